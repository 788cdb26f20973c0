"""Channels on an event loop."""

import asyncio
import contextlib
import os
import random
import select
import threading

import pytest
import tensord
from support import PATIENCE, eventually, finish, fork


@pytest.fixture
def numbers(scratch):
    return scratch.channel(None, (), "int64", slots=2)


@pytest.fixture
def jobs(scratch):
    return scratch.channel(None, capacity=1000, slots=2)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def send(channel, value, timeout=None):
    async with channel.send(timeout) as slot:
        slot.fill_(value)


async def receive(source, timeout=None):
    async with source.receive(timeout) as item:
        return item.item()


async def send_all(channel, count):
    for i in range(count):
        await send(channel, i)
    channel.close_send()


async def collect(source):
    return [item.item() async for item in source]


def test_a_sender_and_a_receiver_share_one_loop(numbers):
    async def main():
        return await asyncio.gather(collect(numbers), send_all(numbers, 50))

    assert run(main())[0] == list(range(50))


def test_subscribers_share_a_loop_with_their_sender(scratch):
    frames = scratch.channel(None, (), "int64", slots=2, broadcast=True)

    async def main():
        async with frames.subscribe() as first, frames.subscribe() as second:
            return await asyncio.gather(collect(first), collect(second), send_all(frames, 50))

    assert run(main())[:2] == [list(range(50))] * 2


def test_another_process_wakes_a_sleeping_task_in_both_directions(numbers):
    def slow_sender():
        async def main():
            for i in range(6):
                await asyncio.sleep(0.02 if i < 3 else 0)
                await send(numbers, i)

        run(main())

    async def main():
        got = [await receive(numbers) for _ in range(3)]
        await asyncio.sleep(0.05)
        return got + [await receive(numbers) for _ in range(3)]

    numbers.fileno()  # The child must make its own.
    (child := fork.Process(target=slow_sender)).start()
    assert run(main()) == list(range(6))
    finish(child)


def test_every_way_to_write_async_with_lets_the_loop_run(numbers):
    def take():
        return numbers.receive(PATIENCE)

    async def through_a_function():
        async with take() as item:
            return item.item()

    async def in_a_branch(flag=True):
        async with numbers.receive(timeout=PATIENCE) if flag else None as item:
            return item.item()

    async def on_a_stack():
        async with contextlib.AsyncExitStack() as stack:
            return (await stack.enter_async_context(numbers.receive(PATIENCE))).item()

    async def by_way_of_a_variable():
        waiting = numbers.receive(PATIENCE)
        async with waiting as item:
            return item.item()

    async def second_of_two():
        async with contextlib.nullcontext(), numbers.receive(*[PATIENCE]) as item:
            return item.item()

    async def main():
        for way in (
            through_a_function,
            in_a_branch,
            on_a_stack,
            by_way_of_a_variable,
            second_of_two,
        ):
            for i in range(20):  # Until Python has specialised its instructions.
                assert (await asyncio.gather(way(), send(numbers, i)))[0] == i

    run(main())


def test_a_plain_call_in_a_coroutine_still_waits_and_raises_at_once(numbers):
    async def main():
        with pytest.raises(tensord.Timeout):
            numbers.receive(timeout=0.001)
        with numbers.send() as slot:
            slot.fill_(3)
        message = numbers.receive()
        assert isinstance(message, tensord.Message)
        async with message as item:
            assert item.item() == 3

    run(main())
    assert numbers.status().held == 0


def test_timeouts_and_closing_are_as_for_blocking_code(numbers):
    async def main():
        waits = [receive(numbers, timeout) for timeout in (0.05, 0, 0.01)]
        for error in await asyncio.gather(*waits, return_exceptions=True):
            assert isinstance(error, tensord.Timeout)
        await send(numbers, 0, timeout=0)
        await send(numbers, 1)
        with pytest.raises(tensord.Timeout, match=r"after 20 ms waiting for a free slot"):
            await send(numbers, 2, timeout=0.02)
        asyncio.get_running_loop().call_later(0.01, numbers.close_send)
        with pytest.raises(tensord.Closed):
            await send(numbers, 2)
        assert await collect(numbers) == [0, 1]
        with pytest.raises(tensord.Closed):
            await receive(numbers)

    run(main())


def test_many_tasks_keep_their_order_and_need_no_descriptor_each(jobs):
    async def main():
        before = len(os.listdir("/proc/self/fd"))
        puts = asyncio.gather(*(jobs.put_async({"i": i}) for i in range(2000)))
        await asyncio.sleep(0.02)
        assert len(os.listdir("/proc/self/fd")) <= before + 2
        got = await asyncio.gather(*(jobs.get_async() for _ in range(2000)))
        assert await puts == [state["i"] for state in got] == list(range(2000))

    run(main())


def test_a_channel_that_is_never_empty_lets_other_tasks_run(numbers):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0.01))
        while not other.done():
            await send(numbers, 1)
            await receive(numbers)

    run(main())


@pytest.mark.parametrize("way", ["async with", "async for", "generator", "get_async"])
def test_cancellation_at_any_point_loses_nothing(jobs, way):
    done, rng, count = [], random.Random(0), 300

    async def handle(item):
        await asyncio.sleep(rng.choice([0, 0, 0.0005]))
        done.append(item.state()["i"])

    async def items():
        async for item in jobs:
            yield item

    async def receiver():
        while way == "get_async":
            done.append((await jobs.get_async())["i"])
        while way == "async with":
            async with jobs.receive() as item:
                await handle(item)
        if way == "generator":
            async with contextlib.aclosing(items()) as source:
                async for item in source:
                    await handle(item)
        async for item in jobs:
            await handle(item)

    async def cancel_soon(coroutine):
        task = asyncio.create_task(coroutine)
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(rng.choice([0, 0, 0, 0.0005]))
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled() or task.result()

    async def sender():
        for i in range(count):
            while await cancel_soon(jobs.put_async({"i": i})) is True:
                pass

    async def main():
        sending = asyncio.create_task(sender())
        while not sending.done() or jobs.status().pending:
            await cancel_soon(receiver())

    run(main())
    assert sorted(done) == list(range(count))
    assert (jobs.status().held, jobs.status().filling) == (0, 0)


def test_break_and_ordinary_exceptions_consume_and_a_cancelled_send_sends_nothing(numbers):
    async def stall():
        async with numbers.send() as slot:
            slot.fill_(9)
            await asyncio.sleep(PATIENCE)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stall(), 0.01)
        await send(numbers, 0)
        await send(numbers, 1)
        async for item in numbers:
            assert item.item() == 0
            break
        with pytest.raises(ZeroDivisionError):  # noqa: PT012
            async for item in numbers:
                item.item() / 0

    run(main())
    assert numbers.status() == tensord.ChannelStatus(0, 0, 0, 2, 0, False, senders=1)


def test_loops_in_several_threads_share_one_handle(numbers):
    parts = []
    threads = [threading.Thread(target=lambda: parts.append(run(collect(numbers)))) for _ in "abc"]
    for thread in threads:
        thread.start()
    run(send_all(numbers, 500))
    for thread in threads:
        thread.join()
    assert sorted(value for part in parts for value in part) == list(range(500))


def test_select_takes_a_channel(jobs):
    assert select.select([jobs], [], [], 0)[0] == []
    jobs.put({})
    eventually(lambda: select.select([jobs], [], [], 0)[0] == [jobs])
    assert jobs.get(timeout=0) == {}
    assert select.select([jobs], [], [], 0)[0] == []

"""Broadcasts, free-form messages, asyncio and the DataLoader, each beside its usual alternative."""

import asyncio
import contextlib
import ctypes
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import iceoryx2  # type: ignore[import-untyped]
import numpy as np
import tensord
import tensord.data
import torch
import zmq
from channel_cases import BATCH, far_end, iceoryx_node, remove_iceoryx_files, repeated
from timing import Case, Timer, seconds_of

SUBSCRIBERS, SLOTS = 3, 8
REQUEST = {"tokens": np.arange(512), "text": "What is the tallest mountain in the world?"}
ASYNC_BYTES = 64 << 10
fork = multiprocessing.get_context("fork")

Read = Callable[[], Any]  # Waits for the next frame, and returns its last byte.


def broadcast_of(subscribe: Callable[[], Read], start: Callable[[], Any], count: int) -> float:
    """Seconds for each frame that all subscribers have seen. Each round has its own processes."""
    barrier = fork.Barrier(SUBSCRIBERS + 1)

    def subscriber() -> None:
        barrier.wait()  # iceoryx2 can lose frames for a subscriber that comes first.
        read = subscribe()
        for _ in range(2):
            barrier.wait()
            assert [read() for _ in range(count)] == [i % 251 for i in range(count)]
            barrier.wait()

    def run() -> None:
        for i in range(count):
            send(i % 251)
        barrier.wait()

    processes = [fork.Process(target=subscriber, daemon=True) for _ in range(SUBSCRIBERS)]
    for process in processes:
        process.start()
    send = start()
    barrier.wait()
    barrier.wait()
    run()  # To map every slot.
    barrier.wait()
    seconds = seconds_of(run)
    for process in processes:
        process.join()
    return seconds / count


def our_broadcast(store: tensord.Store, size: int, filled: int, count: int) -> float:
    frames = store.channel(None, size, "uint8", slots=SLOTS, broadcast=True)

    def subscribe() -> Read:
        mine = frames.subscribe()

        def read() -> Any:
            with mine.receive() as frame:
                return frame.numpy()[-1]

        return read

    def send(value: int) -> None:
        with frames.send() as slot:
            slot.numpy()[-filled:] = value

    return broadcast_of(subscribe, lambda: send, count)


def iceoryx_broadcast(size: int, filled: int, count: int) -> float:
    """It loses no frame either. Subscribers poll, and yield since there are more than cores."""
    frame = type("Frame", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_uint8 * size)]})
    kept = []

    def service(folder: str) -> Any:
        kept.append(node := iceoryx_node(folder))
        builder = node.service_builder(iceoryx2.ServiceName.new("frames")).publish_subscribe(frame)
        builder = builder.subscriber_max_buffer_size(SLOTS).max_subscribers(SUBSCRIBERS)
        return builder.enable_safe_overflow(False).open_or_create()

    def subscribe(folder: str) -> Read:
        subscriber = service(folder).subscriber_builder().create()

        def read() -> Any:
            while (sample := subscriber.receive()) is None:
                os.sched_yield()
            return sample.payload().contents.bytes[-1]

        return read

    def start(folder: str) -> Callable[[int], None]:
        publisher = service(folder).publisher_builder().create()

        def send(value: int) -> None:
            sample = publisher.loan_uninit()
            ctypes.memset(sample.payload_ptr + size - filled, value, filled)
            sample.assume_init().send()

        return send

    with tempfile.TemporaryDirectory() as folder:
        seconds = broadcast_of(lambda: subscribe(folder), lambda: start(folder), count)
        kept.clear()
        remove_iceoryx_files(folder)
    return seconds


def echo_states(ping: Any, pong: Any) -> None:
    while True:
        pong.put(ping.get())


def state_round_trip(ping: Any, pong: Any) -> Timer:
    far_end(echo_states, ping, pong)
    return repeated(lambda: (ping.put(REQUEST), pong.get()), 1000)


def send_frames(socket: Any, state: dict[str, Any]) -> None:
    socket.send_multipart([state["tokens"], state["text"].encode()])


def receive_frames(socket: Any) -> dict[str, Any]:
    tokens, text = socket.recv_multipart()
    return {"tokens": np.frombuffer(tokens, np.int64), "text": text.decode()}


def echo_zmq(address: str) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    socket.connect(address)
    while True:
        send_frames(socket, receive_frames(socket))


def zmq_round_trip() -> Timer:
    """Both ends know the message's form, so it is two bare frames."""
    socket = zmq.Context().socket(zmq.PAIR)
    with tempfile.TemporaryDirectory() as folder:
        socket.bind(address := f"ipc://{folder}/socket")
        far_end(echo_zmq, address)

        def round_trip() -> object:
            send_frames(socket, REQUEST)
            return receive_frames(socket)

        return repeated(round_trip, 1000)


def on_a_loop(loop: asyncio.AbstractEventLoop, trip: Callable[[], Awaitable[object]]) -> Timer:
    async def trips() -> None:
        for _ in range(1000):
            await trip()

    loop.run_until_complete(trips())
    return lambda: seconds_of(lambda: loop.run_until_complete(trips())) / 1000


def echo_in_a_task(ping: tensord.Channel, pong: tensord.Channel) -> None:
    async def echo() -> None:
        async for message in ping:
            async with pong.send() as slot:
                slot.numpy()[:] = message.numpy()

    asyncio.run(echo())


def task_round_trip(store: tensord.Store) -> Timer:
    ping, pong = (store.channel(None, ASYNC_BYTES, "uint8") for _ in range(2))
    far_end(echo_in_a_task, ping, pong)
    values = np.ones(ASYNC_BYTES, np.uint8)

    async def trip() -> object:
        async with ping.send() as slot:
            slot.numpy()[:] = values
        async with pong.receive() as message:
            return message.numpy()[0]

    return on_a_loop(asyncio.new_event_loop(), trip)


def echo_stream(path: str) -> None:
    async def echo() -> None:
        reader, writer = await asyncio.open_unix_connection(path, limit=1 << 20)
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                writer.write(await reader.readexactly(ASYNC_BYTES))
                await writer.drain()

    asyncio.run(echo())


def stream_round_trip() -> Timer:
    loop, values = asyncio.new_event_loop(), bytes(ASYNC_BYTES)
    connected = loop.create_future()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "socket")
        server = asyncio.start_unix_server(
            lambda *ends: connected.set_result(ends), path, limit=1 << 20
        )
        loop.run_until_complete(server)
        far_end(echo_stream, path)
        reader, writer = loop.run_until_complete(connected)

    async def trip() -> object:
        writer.write(values)
        await writer.drain()
        return (await reader.readexactly(ASYNC_BYTES))[0]

    return on_a_loop(loop, trip)


class Samples(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """They cost nothing to make, so the loader is all that is timed."""

    def __init__(self, shape: tuple[int, ...], count: int) -> None:
        self.sample, self.count = torch.rand(shape), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.sample, index


def epochs(kind: Any, shape: tuple[int, ...], batches: int, **options: object) -> Timer:
    """Two workers that persist. The loop reads every value."""
    dataset = Samples(shape[1:], shape[0] * batches)
    loader = kind(dataset, shape[0], num_workers=2, persistent_workers=True, **options)

    def epoch() -> None:
        torch.set_num_threads(1)
        for values, _ in loader:
            values.sum()

    epoch()
    return lambda: seconds_of(epoch) / batches


def loaders(store: tensord.Store, shape: tuple[int, ...], batches: int) -> tuple[Timer, Timer]:
    return (
        epochs(tensord.data.DataLoader, shape, batches, store=store),
        epochs(torch.utils.data.DataLoader, shape, batches),
    )


def stream_cases(store: tensord.Store) -> Iterator[Case]:
    for what, shape, batches, target, label in [
        ("64 x 3 x 224 x 224 float32", BATCH, 24, 2, "DataLoader, 37 MiB batches / PyTorch's"),
        ("64 x 3 x 32 x 32", (64, 3, 32, 32), 200, 1, ""),
        ("8 x 16", (8, 16), 300, 1, ""),
    ]:
        title = f"stream: a DataLoader's batch of {what} / PyTorch's"
        yield Case(title, target, functools.partial(loaders, store, shape, batches), label)
    for what, size, filled, count, label in [
        ("4 KiB", 4096, 4096, 5000, "broadcast of 4 KiB / iceoryx2"),
        ("6 MB", 6_000_000, 6_000_000, 200, ""),
        ("6 MB, of which one byte is written", 6_000_000, 1, 2000, ""),
    ]:
        timers = (
            functools.partial(our_broadcast, store, size, filled, count),
            functools.partial(iceoryx_broadcast, size, filled, count),
        )
        title = f"stream: to three subscribers, {what} / iceoryx2"
        yield Case(title, 1, functools.partial(lambda pair: pair, timers), label)
    states = functools.cache(
        lambda: state_round_trip(*(store.channel(None, capacity="1MiB") for _ in range(2)))
    )
    spawn = multiprocessing.get_context("spawn")
    yield Case(
        "stream: a round trip of 512 tokens and a string / `multiprocessing.Queue`",
        5,
        lambda: (states(), state_round_trip(spawn.Queue(), spawn.Queue())),
        "round trip of a dict / multiprocessing.Queue",
    )
    yield Case(
        "stream: the same round trip / pyzmq over `ipc://`", 1, lambda: (states(), zmq_round_trip())
    )
    yield Case(
        "stream: an asyncio round trip, 64 KiB / asyncio's streams on a Unix socket",
        1,
        lambda: (task_round_trip(store), stream_round_trip()),
        "round trip in asyncio / its streams",
    )


def idle_share(wait: Callable[[], object]) -> float:
    """Of a core, for a wait that lasts five seconds."""
    start = time.process_time()
    with contextlib.suppress(tensord.Timeout):
        wait()
    return (time.process_time() - start) / 5


def report_idle_streams(store: tensord.Store) -> None:
    jobs = store.channel(None, capacity=1024)
    mine = store.channel(None, 4, broadcast=True).subscribe()
    waits = {
        "a receiver": lambda: jobs.get(5),
        "a subscriber": lambda: mine.receive(5),
        "a task": lambda: asyncio.run(jobs.get_async(5)),
    }
    print("\n| While idle | Share of a core |\n|---|---|")
    for who, wait in waits.items():
        print(f"| {who} | {idle_share(wait):.3%} |")

"""The chaos test's Python workers, which keep the model of model.h as the C++ ones do.

SIGINT, a SIGTERM that exits, and the cancellation of tasks end a life here, but not the process.
So whatever a stop leaves held hangs the others.
"""

import asyncio
import ctypes
import mmap
import os
import random
import signal
import sys
import time

import tensord

COUNTERS = ["small", "large", "state:a", "state:b"]
ABOUT_TO_COMMIT, TAKEN, CONSUMED = 1, 4, 8

given = {name: int(value) for name, value in (word.split("=") for word in sys.argv[2:])}
place, memory = given["place"], mmap.mmap(given["file"], 0)
random.seed(given["seed"])


class Counter(ctypes.Structure):
    _fields_ = (
        ("writer", ctypes.c_uint32),
        ("readers", ctypes.c_uint32 * given["places"]),
        ("value", ctypes.c_int64),
        ("version", ctypes.c_uint64),
    )


def in_model(name, kind, count):
    return (kind * count).from_buffer(memory, given[name])


assert ctypes.sizeof(Counter) == given["counter_bytes"]
counters = in_model("counters", Counter, len(COUNTERS))
steps = in_model("steps", ctypes.c_uint64, given["places"])
next_life, life = (in_model(n, ctypes.c_uint32, given["places"]) for n in ("next_life", "life"))
doomed = in_model("doomed", ctypes.c_bool, 1 << 24)
history = in_model("history", ctypes.c_uint8, 1 << 28)


def require(condition, complaint):
    if not condition:
        print("in a Python worker:", complaint, file=sys.stderr, flush=True)
        os._exit(1)


def is_gone(other):
    return other == 0 or doomed[other]


def pause():
    return random.random() * 0.001


def checked_value(counter, tensor):
    values = tensor.numpy()
    require((values == values[0]).all(), "a torn tensor was not reported")
    require(values[0] >= counter.value, "an acknowledged write was lost")
    require(tensor.version >= counter.version, "a version went back")
    return int(values[0])


def begin_write(counter, held, repairs):
    require(is_gone(counter.writer), "two writers got in")
    counter.writer = life[place]
    require(all(map(is_gone, counter.readers)), "a writer got in beside a reader")
    value = 1 + (int(held.numpy().max()) if repairs else checked_value(counter, held))
    held.numpy()[: len(held) // 2] = value
    return value


def end_write(counter, held, value):
    held[len(held) // 2 :].fill_(value)
    require(counter.writer == life[place], "a living writer lost its lock")
    counter.writer = 0


def acknowledge(counter, value):
    counter.value = max(counter.value, value)  # A race can only make the model more lenient.
    steps[place] += 1


def write(tensors, channel):
    life[place] = next_life[place]
    while True:
        counter, tensor = random.choice(tensors)
        repairs = tensor.torn
        try:
            with tensor.write(repair=repairs) as held:
                value = begin_write(counter, held, repairs)
                time.sleep(pause())
                end_write(counter, held, value)
        except tensord.Torn:
            continue
        acknowledge(counter, value)
        time.sleep(pause())


async def write_in_a_task(tensors):
    while True:
        counter, tensor = random.choice(tensors)
        repairs = tensor.torn
        try:
            async with tensor.write(repair=repairs) as held:
                value = begin_write(counter, held, repairs)
                await asyncio.sleep(pause())
                end_write(counter, held, value)
        except tensord.Torn:
            continue
        acknowledge(counter, value)
        await asyncio.sleep(5 * pause())


def run_tasks(tensors, channel):
    async def main():
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        while True:
            life[place] = next_life[place]
            tasks = [asyncio.create_task(write_in_a_task(tensors)) for _ in range(3)]
            await stop.wait()
            stop.clear()
            require(all([task.cancel() for task in tasks]), f"a task failed: {tasks}")  # noqa: C419
            await asyncio.wait(tasks)

    asyncio.run(main())


def receive(tensors, channel):
    life[place] = next_life[place]
    for message in channel:
        number = int(message.numpy()[0])
        before = history[number]
        history[number] |= TAKEN
        require(before & ABOUT_TO_COMMIT, "a message came before its commit")
        require(not before & TAKEN or message.redelivered, "a message came twice, unmarked")
        time.sleep(pause())
        require((message.numpy() == number).all(), "a held message changed")
        history[number] |= CONSUMED
        steps[place] += 1


def main():
    store = tensord.connect(sys.argv[1], timeout=None)
    tensors = [(counters[i], store.open(name)) for i, name in enumerate(COUNTERS)]
    channel = store.channel("feed")
    tensord.set_nested_lock_timeout(None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        try:
            (write, run_tasks, receive)[given["role"]](tensors, channel)
        except (KeyboardInterrupt, SystemExit):
            continue


main()

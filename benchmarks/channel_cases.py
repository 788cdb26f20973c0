"""Channels between two processes, beside torch.multiprocessing's queue and iceoryx2."""

import ctypes
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import iceoryx2  # type: ignore[import-untyped]
import numpy as np
import tensord
import torch
import torch.multiprocessing as multiprocessing
from timing import Case, Timer, seconds_of

BATCH = (64, 3, 224, 224)
FLOATS = 1024
context = multiprocessing.get_context("spawn")


class Payload(ctypes.Structure):
    _fields_ = (("values", ctypes.c_float * FLOATS),)


def far_end(target: Callable[..., None], *arguments: object) -> None:
    context.Process(target=target, args=arguments, daemon=True).start()


def repeated(action: Callable[[], object], count: int) -> Timer:
    def run() -> None:
        for _ in range(count):
            action()

    action()
    return lambda: seconds_of(run) / count


def echo_channel(ping: tensord.Channel, pong: tensord.Channel) -> None:
    while True:
        with ping.receive() as message, pong.send() as slot:
            slot.numpy()[:] = message.numpy()


def channel_round_trip(store: tensord.Store) -> Timer:
    ping, pong = store.channel(None, FLOATS), store.channel(None, FLOATS)
    far_end(echo_channel, ping, pong)
    values = np.ones(FLOATS, np.float32)

    def round_trip() -> object:
        with ping.send() as slot:
            slot.numpy()[:] = values
        with pong.receive() as message:
            return message.numpy()[0]

    return repeated(round_trip, 10_000)


def echo_queue(ping: Any, pong: Any) -> None:
    while True:
        pong.put(ping.get().clone())


def queue_round_trip() -> Timer:
    ping, pong = context.Queue(), context.Queue()
    far_end(echo_queue, ping, pong)
    values = torch.ones(FLOATS)

    def round_trip() -> object:
        ping.put(values.clone())
        return pong.get()[0]

    return repeated(round_trip, 100)


def iceoryx_node(folder: str) -> Any:
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(folder)
    config.global_cfg.prefix = iceoryx2.FileName.new(Path(folder).name)
    builder = iceoryx2.NodeBuilder.new().config(config)
    builder = builder.signal_handling_mode(iceoryx2.SignalHandlingMode.Disabled)
    return builder.create(iceoryx2.ServiceType.Ipc)


def remove_iceoryx_files(folder: str) -> None:
    for leftover in Path("/dev/shm").glob(f"{Path(folder).name}*"):
        leftover.unlink()


class Ports:
    """Publish and subscribe, polled, which is iceoryx2's fastest way."""

    def __init__(self, folder: str, out: str, into: str) -> None:
        self.node = iceoryx_node(folder)
        self.publisher = self._service(out).publisher_builder().create()
        self.subscriber = self._service(into).subscriber_builder().create()

    def _service(self, name: str) -> Any:
        builder = self.node.service_builder(iceoryx2.ServiceName.new(name))
        return builder.publish_subscribe(Payload).open_or_create()

    def receive(self) -> Any:
        while (sample := self.subscriber.receive()) is None:
            pass
        return sample.payload().contents


def echo_iceoryx(folder: str, trips: int, barrier: Any) -> None:
    ports = Ports(folder, "pong", "ping")
    barrier.wait()
    for _ in range(trips):
        ports.publisher.send_copy(ports.receive())
    barrier.wait()


def iceoryx_round_trip() -> float:
    """Its far end would poll for ever, so each round has its own."""
    trips, values = 10_000, Payload()
    with tempfile.TemporaryDirectory() as folder:
        ports, barrier = (
            Ports(folder, "ping", "pong"),
            multiprocessing.get_context("fork").Barrier(2),
        )
        echo = multiprocessing.get_context("fork").Process(
            target=echo_iceoryx, args=(folder, trips + 1, barrier)
        )
        echo.start()
        barrier.wait()
        seconds = repeated(
            lambda: (ports.publisher.send_copy(values), ports.receive().values[0]), trips
        )()
        barrier.wait()
        echo.join()
        vars(ports).clear()
        remove_iceoryx_files(folder)
    return seconds


def drain_channel(batches: tensord.Channel, done: Any) -> None:
    for message in batches:
        if message.torch()[-1, -1, -1, -1] == 0:
            done.release()


def drain_and_keep(batches: tensord.Channel, done: Any) -> None:
    for message in batches:
        batch = message.torch()
        if batch[-1, -1, -1, -1] == 0:
            done.release()


def drain_queue(batches: Any, done: Any) -> None:
    while True:
        if batches.get()[-1, -1, -1, -1] == 0:
            done.release()


def stream_of(send: Callable[[int], object], done: Any, count: int) -> Timer:
    """The last batch is zeros, and the far end says when it has seen it."""

    def run() -> None:
        torch.set_num_threads(1)
        for value in reversed(range(count)):
            send(value)
        done.acquire()

    run()
    return lambda: seconds_of(run) / count


def channel_batches(store: tensord.Store) -> Timer:
    batches, done = store.channel(None, BATCH), context.Semaphore(0)
    far_end(drain_channel, batches, done)

    def send(value: int) -> None:
        with batches.send() as slot:
            slot.torch().fill_(value)

    return stream_of(send, done, 32)


def kept_batches(store: tensord.Store) -> Timer:
    """On both sides, each view is still referenced when its slot is given up."""
    batches, done = store.channel(None, BATCH), context.Semaphore(0)
    far_end(drain_and_keep, batches, done)

    def send(value: int) -> None:
        with batches.send() as slot:
            batch = slot.torch()
            batch.fill_(value)

    return stream_of(send, done, 32)


def queue_batches() -> Timer:
    batches, done = context.Queue(8), context.Semaphore(0)
    far_end(drain_queue, batches, done)
    return stream_of(lambda value: batches.put(torch.empty(BATCH).fill_(value)), done, 8)


def fill_alone() -> Timer:
    batch = torch.empty(BATCH)
    return repeated(lambda: batch.fill_(1), 32)


def channel_cases(store: tensord.Store) -> Iterator[Case]:
    trip = functools.cache(lambda: channel_round_trip(store))
    batches = functools.cache(lambda: channel_batches(store))
    queue = "`torch.multiprocessing.Queue`"
    yield Case(
        f"round trip, 4 KiB / {queue}",
        50,
        lambda: (trip(), queue_round_trip()),
        "round trip in Python / torch's Queue",
    )
    yield Case(
        "round trip, 4 KiB / iceoryx2, polling",
        1,
        lambda: (trip(), iceoryx_round_trip),
        "round trip in Python / iceoryx2",
    )
    yield Case(
        f"fill and pass a 37 MiB batch / {queue}",
        20,
        lambda: (batches(), queue_batches()),
        "fill and pass a batch / torch's Queue",
    )
    yield Case("the same batch / the fill alone", 1 / 1.25, lambda: (batches(), fill_alone()))
    yield Case(
        "the same, with views that outlive their blocks / the fill alone",
        1 / 1.25,
        lambda: (kept_batches(store), fill_alone()),
    )

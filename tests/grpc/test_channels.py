"""Send and Receive, beside the library's senders and receivers."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
import torch
from harness import MIB, PATIENCE, eventually, field, joined, refused


class Receiver:
    def __init__(self, daemon, name="c", timeout=PATIENCE, **first):
        self.requests = queue.SimpleQueue()
        self.ask(name=name, **first)
        self.stream = daemon.rpc.Receive(iter(self.requests.get, None), timeout=timeout)

    def ask(self, **fields):
        self.requests.put(pb.ReceiveRequest(**fields))

    def next(self):
        """The message's arrays, or None at the stream's end. `head` is its first response."""
        responses = []
        for response in self.stream:
            responses.append(response)
            if not response.more:
                self.head = responses[0]
                parts = joined(part for each in responses for part in each.message.fields)
                return {key: array for key, (array, _) in parts.items()}
        return None

    def acknowledge(self, **fields):
        self.ask(acknowledge=self.head.sequence, **fields)

    def __del__(self):
        self.requests.put(None)


def send(daemon, arrays, metadata=None, timeout=PATIENCE, **more):
    message = {"fields": [field(*item) for item in arrays.items()], "metadata": metadata}
    request = pb.SendRequest(name="c", message=message, **more)
    return daemon.rpc.Send(request, timeout=timeout).sequence


def number(value):
    return {"": np.array(value, np.int32)}


@pytest.fixture
def channel(daemon):
    return daemon.store.channel("c", (), "int32", slots=2)


@pytest.mark.parametrize("rows", [4, 1, 0])
def test_fixed_fields_go_both_ways(daemon, rows):
    channel = daemon.store.channel(
        "c", fields={"image": ((4, 3 * MIB // 2), "uint8"), "label": (4, "int64")}, slots=1
    )
    random = np.random.default_rng(0)
    sent = {"label": np.arange(rows), "image": random.integers(0, 255, (rows, 3 * MIB // 2), "u1")}
    assert send(daemon, sent) == 0
    with channel.receive() as message:
        np.testing.assert_equal({key: message[key].numpy() for key in sent}, sent)

    # The label is never asked for, so it is zeros and not what the daemon left.
    with channel.send(rows=rows) as slot:
        slot["image"].numpy()[...] = sent["image"]
    np.testing.assert_equal(Receiver(daemon).next(), sent | {"label": np.zeros(rows)})


def test_free_form_goes_both_ways(daemon):
    daemon.rpc.CreateChannel(pb.CreateChannelRequest(name="c", capacity=MIB))
    channel = daemon.store.channel("c", capacity="1MiB")
    sent = {"odd": np.int8([1, 2, 3]), "z": np.ones((2, 2), complex), "none": np.ones((0, 2))}
    send(daemon, sent, {"camera": "é"})
    np.testing.assert_equal(channel.get(), sent | {"camera": "é"})

    base = torch.arange(12).reshape(3, 4)
    channel.put({"t": base.T, "row": base[1], "step": 7})
    receiver = Receiver(daemon)
    np.testing.assert_equal(receiver.next(), {"t": base.T.numpy(), "row": base[1].numpy()})
    assert receiver.head.message.metadata["step"] == "7"
    with refused("INVALID_ARGUMENT", "capacity"):
        send(daemon, {"x": np.ones(MIB + 1, np.uint8)})
    with refused("INVALID_ARGUMENT", "needs a dtype"):
        daemon.rpc.Send(pb.SendRequest(name="c", message={"fields": [{"key": "x"}]}))


def test_a_damaged_message_fails_one_stream_and_holds_up_no_other(daemon):
    daemon.store.channel("c", capacity=100, slots=2)
    send(daemon, {"marker-key": np.int8([1])})
    send(daemon, {"next": np.int8([2])})
    segments = daemon.state.parent.glob(f"{daemon.state.name}-*")
    (path,) = (path for path in segments if b"marker-key" in path.read_bytes())
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"marker-key"))
        file.write(b"M")
    with refused("DATA_LOSS", "message 0"):
        Receiver(daemon).next()
    assert Receiver(daemon).next() == {"next": [2]}


@pytest.mark.parametrize(
    "ending", ["cancel", "half-close", "deadline", "requeue", "wrong", "silent", "kill", "stop"]
)
def test_what_is_not_acknowledged_is_delivered_again(daemon, channel, ending):
    send(daemon, number(5))
    receiver = Receiver(daemon, timeout=2 if ending == "deadline" else PATIENCE)
    assert (receiver.next(), receiver.head.deliveries) == (number(5), 1)
    if ending == "cancel":
        receiver.stream.cancel()
    elif ending == "half-close":
        receiver.requests.put(None)
    elif ending == "requeue":
        receiver.ask(requeue=0, finish=True)
    elif ending in ("wrong", "silent"):
        receiver.ask(**({"acknowledge": 1} if ending == "wrong" else {}))
        with refused("INVALID_ARGUMENT", "message"):
            receiver.next()
    elif ending in ("kill", "stop"):
        daemon.process.kill() if ending == "kill" else daemon.process.terminate()
        daemon.process.wait(PATIENCE)
        daemon.start()
    again = Receiver(daemon)
    assert (again.next(), again.head.sequence, again.head.deliveries) == (number(5), 0, 2)
    again.acknowledge(finish=True)
    assert again.next() is None
    assert (channel.status().pending, channel.status().held) == (0, 0)


def test_a_stream_that_breaks_within_a_message(daemon):
    channel = daemon.store.channel("c", 64 * MIB, "uint8", slots=1)
    send(daemon, {"": np.full(64 * MIB, 3, np.uint8)})
    receiver = Receiver(daemon)
    assert next(receiver.stream).more
    receiver.stream.cancel()
    with channel.receive(timeout=PATIENCE) as message:
        assert (message.redelivered, (message.numpy() == 3).all()) == (True, True)


def test_each_message_reaches_one_receiver_and_a_close_ends_them(daemon, channel):
    def over_grpc():
        receiver, got = Receiver(daemon), []
        while (message := receiver.next()) is not None:
            got.append(int(message[""]))
            receiver.acknowledge()
        return got

    def by_library():
        return [int(message.numpy()) for message in channel]

    with ThreadPoolExecutor() as pool:
        receivers = [pool.submit(each) for each in (over_grpc, over_grpc, by_library)]
        for value in range(600):
            send(daemon, number(value), close=value == 599)
        got = [receiver.result(PATIENCE) for receiver in receivers]
    assert all(each == sorted(each) for each in got)
    assert sorted(value for each in got for value in each) == list(range(600))
    with refused("FAILED_PRECONDITION", "closed"):
        send(daemon, number(0))


def test_a_closed_channel_waits_for_what_another_stream_holds(daemon, channel):
    send(daemon, number(1))
    daemon.rpc.Send(pb.SendRequest(name="c", close=True))
    holder = Receiver(daemon)
    holder.next()
    with refused("DEADLINE_EXCEEDED", "a message from"):
        Receiver(daemon, wait_micros=0).next()
    holder.stream.cancel()
    assert Receiver(daemon).next() == number(1)


def test_each_stream_of_a_broadcast_is_a_subscriber(daemon):
    channel = daemon.store.channel(
        "c", (), "int32", slots=2, broadcast=True, overflow="drop_oldest"
    )
    receivers = [Receiver(daemon), Receiver(daemon)]
    for receiver in receivers:
        receiver.stream.initial_metadata()
    send(daemon, number(0))
    assert [receiver.next() for receiver in receivers] == [number(0)] * 2
    for value in 1, 2, 3:
        send(daemon, number(value))
    for receiver in receivers:
        receiver.acknowledge()
        assert (receiver.next(), receiver.head.missed) == (number(3), 2)
        receiver.ask(requeue=3)
        assert (receiver.next(), receiver.head.deliveries) == (number(3), 2)
        receiver.stream.cancel()
    eventually(lambda: channel.status().subscribers == 0)


def test_a_refused_send_takes_no_slot(daemon):
    channel = daemon.store.channel(
        "c", fields={"a": (2, "int8"), "b": (2, "int8")}, slots=1, overflow="drop_oldest"
    )
    good = {"a": np.int8([1, 2]), "b": np.int8([3, 4])}
    send(daemon, good)
    for text, arrays in [
        ("must be int8", good | {"b": np.int16([3, 4])}),
        ("of shape [2]", good | {"a": np.int8([1, 2, 3])}),
        ("of shape [1]", good | {"a": np.int8([1])}),
        ('"b" is missing', {"a": good["a"]}),
        ('no field "c"', good | {"c": good["a"]}),
    ]:
        with refused("INVALID_ARGUMENT", text):
            send(daemon, arrays, close=True)
    with refused("INVALID_ARGUMENT", "no metadata"):
        send(daemon, good, {"k": "v"})
    with refused("INVALID_ARGUMENT", "has 1 bytes"):
        message = {"fields": [{"key": "a", "shape": [2], "data": b"1"}]}
        daemon.rpc.Send(pb.SendRequest(name="c", message=message))
    status = channel.status()
    assert (status.pending, status.dropped, status.closed) == (1, 0, False)


def test_waits_end_with_the_deadline_or_the_name(daemon, channel):
    send(daemon, number(0))
    send(daemon, number(1))
    with refused("DEADLINE_EXCEEDED"):
        send(daemon, number(2), timeout=0.3)
    assert [int(channel.receive().numpy()) for _ in range(2)] == [0, 1]
    with pytest.raises(tensord.Timeout):
        channel.receive(timeout=0.3)
    receiver = Receiver(daemon)
    receiver.stream.initial_metadata()
    daemon.store.delete("c")
    with refused("NOT_FOUND"):
        receiver.next()
    daemon.store.create("c", 1)
    with refused("INVALID_ARGUMENT", "not a channel"):
        Receiver(daemon).next()


def test_senders_that_fill_the_daemon_keep_out_no_receiver_and_no_other_call(daemon):
    daemon.store.channel("c", 30 * MIB, "uint8", slots=1)
    message = {"fields": [field("", np.ones(30 * MIB, np.uint8))]}
    request = pb.SendRequest(name="c", message=message)
    sends = [daemon.rpc.Send.future(request, timeout=PATIENCE) for _ in range(12)]
    receiver = Receiver(daemon)
    assert receiver.next()[""].all()
    eventually(lambda: "the channel was full" in daemon.log)
    daemon.rpc.Put(pb.PutRequest(name="x", shape=[MIB], data=bytes(4 * MIB)), timeout=PATIENCE)

    def close():
        codes = [each.code().name for each in sends]
        daemon.rpc.Send(pb.SendRequest(name="c", close=True))
        return codes

    with ThreadPoolExecutor() as pool:
        codes, received = pool.submit(close), 0
        while True:
            received += 1
            receiver.acknowledge()
            if receiver.next() is None:
                break
    assert set(codes.result()) == {"OK", "ABORTED"}
    assert codes.result().count("OK") == received

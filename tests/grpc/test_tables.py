"""Append, and Read and Wait for a table."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import MIB, PATIENCE, field, joined, refused

FIELDS = {"emb": ((2, 3), "float32"), "points": ((None, 2), "int16"), "text": str, "jpeg": bytes}


def read(daemon, name, **fields):
    responses = daemon.rpc.Read(pb.ReadRequest(name=name, **fields), timeout=PATIENCE)
    return joined(part for response in responses for part in response.fields)


def append(daemon, name, fields, **more):
    return daemon.rpc.Append(pb.AppendRequest(name=name, fields=fields, **more)).first


def random_rows(random, count):
    lengths = random.integers(0, 4, count)
    return {
        "emb": random.random((count, 2, 3), np.float32),
        "points": [random.integers(-9, 9, (n, 2), np.int16) for n in lengths],
        "text": ["é✓\0"[:n] for n in lengths],
        "jpeg": [random.bytes(n) for n in lengths],
    }


def as_fields(rows):
    def packed(key, each):
        return field(key, np.frombuffer(b"".join(each), np.uint8), map(len, each))

    points = np.concatenate([np.empty((0, 2), np.int16), *rows["points"]])
    return [
        packed("jpeg", rows["jpeg"]),
        packed("text", [text.encode() for text in rows["text"]]),
        field("points", points, map(len, rows["points"])),
        field("emb", rows["emb"]),
    ]


def test_both_ways_agree_with_the_library(daemon):
    random = np.random.default_rng(0)
    table = daemon.store.table("t", fields=FIELDS)
    np.testing.assert_equal(read(daemon, "t"), joined(as_fields(table[:])))
    for count in 3, 0, 50_000, 1:
        rows, first = random_rows(random, count), len(table)
        assert append(daemon, "t", as_fields(rows)) == first
        np.testing.assert_equal(table[first:], rows)
        table.append(random_rows(random, count))

    some = random.integers(-len(table), len(table), 300)
    for request, index in [
        ({}, np.s_[:]),
        ({"slice": [{"start": -7}]}, np.s_[-7:]),
        ({"slice": [{"start": 2, "stop": 900, "step": 7}]}, np.s_[2:900:7]),
        ({"slice": [{"start": 10**9}]}, np.s_[:0]),
        ({"rows": {"values": some}}, some),
        ({"rows": {}}, np.s_[:0]),
        ({"slice": [{"start": 5, "step": 2}], "rows": {"values": [3, 0]}}, [11, 5]),
    ]:
        expected = joined(as_fields(table[index]))
        np.testing.assert_equal(read(daemon, "t", **request), expected)
        np.testing.assert_equal(read(daemon, "t:text", **request), {"text": expected["text"]})


def test_large_rows_and_many_lengths_fit_a_stock_client(daemon):
    table = daemon.store.table("t", fields={"blob": bytes})
    blobs = [np.random.default_rng(0).bytes(9 * MIB), *[b""] * 5_000_000]
    table.append({"blob": blobs})
    data, lengths = read(daemon, "t")["blob"]
    assert (data.tobytes() == blobs[0], lengths == list(map(len, blobs))) == (True, True)


def test_numbers_are_converted_if_they_fit(daemon):
    table = daemon.store.table("t", fields={"n": ((), "uint8")})
    append(daemon, "t", [field("n", np.array([1.0, 255.0]))])
    append(daemon, "t", [pb.FieldValues(key="n", shape=[1], data=b"\7")])
    for number in 256, -1, 0.5:
        with refused("INVALID_ARGUMENT", 'field "n"'):
            append(daemon, "t", [field("n", np.array([number]))])
    assert table["n"].tolist() == [1, 255, 7]


def test_a_refused_append_changes_nothing(daemon):
    table = daemon.store.table("t", fields=FIELDS)
    good = as_fields(random_rows(np.random.default_rng(0), 2))
    two = np.frombuffer("é".encode(), np.uint8)
    for text, change in [
        ("has 1 bytes but float32", pb.FieldValues(key="emb", shape=[2, 2, 3], data=b"1")),
        ("first dimension is the rows", field("emb", np.ones((2, 3)))),
        ("first dimension is the rows", field("emb", np.array(1.0))),
        ('has 2 rows, but field "emb" has 3', field("emb", np.ones((3, 2, 3)))),
        ("takes no lengths", field("emb", np.ones((2, 2, 3)), [1, 1])),
        ("add up to 1 but it has 2", field("jpeg", two, [1, 0])),
        ("add up to more", field("jpeg", two, [1, 2**63 - 1])),
        ("negative", field("jpeg", two, [-1, 3])),
        ("UTF-8", field("text", two, [1, 1])),
        ("only uint8", field("text", two.astype("int32"), [2, 0])),
    ]:
        with refused("INVALID_ARGUMENT", text):
            append(daemon, "t", [change if f.key == change.key else f for f in good])
    for text, fields in [
        ('"jpeg" is missing', good[1:]),
        ("given twice", [*good, good[0]]),
        ('no field "more"', [*good, field("more", two)]),
    ]:
        with refused("INVALID_ARGUMENT", text):
            append(daemon, "t", fields)
    with refused("ABORTED", "0 rows have been appended"):
        append(daemon, "t", good, if_appended=2)
    assert (len(table), append(daemon, "t", good, if_appended=0), len(table)) == (0, 0, 2)


def test_bad_names_and_indices(daemon):
    daemon.store.table("t", fields={"n": ((), "int8")}).append({"n": [1, 2]})
    daemon.store.create("x", 1)
    for code, text, name, request in [
        ("INVALID_ARGUMENT", "2 is out of range for 2 rows", "t", {"rows": {"values": [0, 2]}}),
        ("INVALID_ARGUMENT", "is a range", "t", {"slice": [{"index": 0}]}),
        ("INVALID_ARGUMENT", "2 dimensions", "t", {"slice": [{}, {}]}),
        ("INVALID_ARGUMENT", "bundle versions", "t", {"bundle_version": 1}),
        ("NOT_FOUND", 'no field "m"', "t:m", {}),
    ]:
        with refused(code, text):
            read(daemon, name, **request)
    with refused("INVALID_ARGUMENT", "not a table"):
        append(daemon, "x", [])
    with refused("NOT_FOUND", '"none"'):
        append(daemon, "none", [])


def test_a_full_store_refuses_an_append_whole(launch):
    daemon = launch("--memory-limit", "16MiB")
    table = daemon.store.table("t", fields={"row": (MIB, "uint8")})
    daemon.store.create("other", 8 * MIB, "uint8")
    with refused("RESOURCE_EXHAUSTED"):
        append(daemon, "t", [field("row", np.ones((10, MIB), np.uint8))])
    assert append(daemon, "t", [field("row", np.ones((2, MIB), np.uint8))]) == 0
    assert len(table) == 2


@pytest.mark.parametrize("batch", [3, 700])
def test_a_rings_rows_are_whole_beside_appenders(daemon, batch):
    ring = daemon.store.table("r", fields={"a": (512, "int64"), "b": ((), "int64")}, capacity=500)
    done = threading.Event()

    def rows(n):
        numbers = np.arange(n * batch, (n + 1) * batch)
        return {"a": numbers[:, None].repeat(512, 1), "b": numbers}

    def keep_appending():
        for n in range(0, 10**9, 2):
            ring.append(rows(n))
            append(daemon, "r", [field(*item) for item in rows(n + 1).items()])
            if done.is_set():
                return

    with ThreadPoolExecutor() as pool:
        appender = pool.submit(keep_appending)
        try:
            ring.wait(rows=500, timeout=PATIENCE)
            for _ in range(60):
                responses = list(daemon.rpc.Read(pb.ReadRequest(name="r")))
                got = joined(part for response in responses for part in response.fields)
                end = responses[0].version
                np.testing.assert_array_equal(got["b"][0], np.arange(end - 500, end))
                assert (got["a"][0] == got["b"][0][:, None]).all()
        finally:
            done.set()
        appender.result()


def test_wait_counts_rows(daemon):
    table = daemon.store.table("t", fields={"n": ((), "int8")})
    assert daemon.rpc.Wait(pb.WaitRequest(name="t")).version == 0
    waiting = daemon.rpc.Wait.future(pb.WaitRequest(name="t", newer_than=0))
    table.append({"n": [1, 2]})
    assert waiting.result(PATIENCE).version == 2
    with refused("DEADLINE_EXCEEDED"):
        daemon.rpc.Wait(pb.WaitRequest(name="t", newer_than=2**64 - 1), timeout=0.2)
    waiting = daemon.rpc.Wait.future(pb.WaitRequest(name="t", newer_than=2))
    daemon.store.delete("t")
    with refused("NOT_FOUND"):
        waiting.result(PATIENCE)

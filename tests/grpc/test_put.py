"""Put, and Read of a tensor's rows."""

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import MIB, eventually, refused


def put(daemon, name, values, **fields):
    dtype = getattr(pb, "D_TYPE_" + values.dtype.name.upper())
    request = pb.PutRequest(
        name=name, dtype=dtype, shape=values.shape, data=values.tobytes(), **fields
    )
    return daemon.rpc.Put(request).revision


@pytest.mark.parametrize("shape", [(), (0, 3), (1024,), (3, 1_000_003)])
@pytest.mark.parametrize("dtype", ["bool", "int16", "complex128"])
def test_put_is_an_ordinary_tensor(daemon, shape, dtype):
    values = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    put(daemon, "x", values)
    daemon.kill()
    daemon.start()
    np.testing.assert_array_equal(daemon.store.open("x").numpy(), values, strict=True)


def test_overwriting_and_retrying(daemon):
    first = put(daemon, "x", np.int8([1]), request_id=7)
    held = daemon.store.open("x")
    with refused("ALREADY_EXISTS", '"x"'):
        put(daemon, "x", np.int8([2]))
    assert put(daemon, "x", np.int8([3]), overwrite=True, atomic=True) > first
    assert put(daemon, "x", np.int8([1]), request_id=7) == first
    now = daemon.store.open("x")
    assert (held.tolist(), held.stale, now.tolist(), now.atomic) == ([1], True, [3], True)


def test_a_refused_put_changes_nothing(launch):
    daemon = launch("--memory-limit", "8MiB")
    put(daemon, "x", np.int8([1]))
    for code, text, fields in [
        (
            "INVALID_ARGUMENT",
            "3 bytes but float32 of shape [1] has 4",
            {"shape": [1], "data": b"abc"},
        ),
        ("INVALID_ARGUMENT", "has 5 bytes", {"data": b"abcde"}),
        ("INVALID_ARGUMENT", "0 or 1", {"dtype": pb.D_TYPE_BOOL, "data": b"\2"}),
        ("INVALID_ARGUMENT", "negative", {"shape": [-1]}),
        ("INVALID_ARGUMENT", "overflows", {"shape": [2**62, 4]}),
        ("RESOURCE_EXHAUSTED", "needs", {"shape": [4 * MIB], "data": bytes(16 * MIB)}),
    ]:
        with refused(code, text):
            daemon.rpc.Put(pb.PutRequest(name="x", overwrite=True, **fields))
    assert daemon.store.open("x").tolist() == [1]
    assert daemon.store.status().unnamed_bytes == 0


def test_puts_that_replace_each_other_need_little_room(launch):
    daemon = launch("--memory-limit", "8MiB")
    for size in [4096] * 4000 + [3 * MIB] * 10:
        put(daemon, "x", np.full(size, size % 251, np.uint8), overwrite=True)
    assert (daemon.read("x", "uint8") == 3 * MIB % 251).all()


def test_the_daemon_soon_unmaps_what_it_has_served(daemon):
    def mapped():
        with open(f"/proc/{daemon.process.pid}/maps") as maps:
            return sum(f"{daemon.state}-" in line for line in maps)

    before = mapped()
    for i in range(50):
        put(daemon, str(i), np.zeros(MIB, np.uint8))
    assert mapped() <= before + 32
    eventually(lambda: mapped() == before)


def test_rows_are_numpys(daemon):
    random = np.random.default_rng(0)
    values = random.integers(0, 1000, (40, 6, 5)).astype("int16")
    daemon.store.publish(
        "b", {"plain": values, "strided": values.T, "flat": values[:, 0, 0].copy()}
    )
    for key, whole in ("plain", values), ("strided", values.T), ("flat", values[:, 0, 0]):
        for slices, part in ([], whole), ([pb.Slice(start=1, step=2)], whole[1::2]):
            for count in 0, 1, 30_000:
                rows = random.integers(-len(part), len(part), count)
                read = daemon.read(f"b:{key}", "int16", slice=slices, rows={"values": rows})
                np.testing.assert_array_equal(read, part[rows], strict=True)


def test_rows_larger_than_a_response(daemon):
    values = np.random.default_rng(0).random((3, 2 * MIB), np.float32)
    daemon.store.put("x", values)
    np.testing.assert_array_equal(daemon.read("x", rows={"values": [2, 0]}), values[[2, 0]])


def test_a_row_out_of_range_sends_nothing(daemon):
    daemon.store.create("x", (3, MIB))
    daemon.store.create("one", ())
    for row in 3, -4, -(2**63):
        with refused("INVALID_ARGUMENT", f"{row} is out of range for 3 rows"):
            next(daemon.rpc.Read(pb.ReadRequest(name="x", rows={"values": [0, 1, 2, row]})))
    with refused("INVALID_ARGUMENT", "no rows"):
        daemon.read("one", rows={"values": [0]})

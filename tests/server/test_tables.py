"""Tables in the daemon: their memory, restarts, deaths, damage and tensorctl."""

import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import MIB, PATIENCE, eventually, hooked, refused, running

FIELDS = {"x": (256, "int32"), "text": str}
ROW_BYTES = 1024 + 8 + 100


def rows(start, count):
    numbers = np.arange(start, start + count, dtype="int32")
    return {"x": np.repeat(numbers[:, None], 256, 1), "text": [f"{n:100}" for n in numbers]}


def check(table, count):
    assert len(table) == count
    got, wanted = table[:], rows(0, count)
    assert (got["x"] == wanted["x"]).all()
    assert got["text"] == wanted["text"]


def file_of(daemon):
    (file,) = Path("/dev/shm").glob(f"{daemon.state.name}-*")
    return file


def test_it_takes_little_more_than_its_rows_and_is_charged_what_it_takes(daemon):
    table = daemon.store.table("t", FIELDS)
    assert daemon.store.status().used_bytes <= 256 << 10
    sizes = set()
    for start in range(0, 60_000, 200):
        table.append(rows(start, 200))
        sizes.add(size := daemon.store.list()[0].nbytes)
        assert len(table) * ROW_BYTES <= size <= max(1.25 * len(table) * ROW_BYTES, 6 * MIB)
    assert len(sizes) < 100
    assert size == daemon.store.status().used_bytes == file_of(daemon).stat().st_blocks * 512
    daemon.kill()
    table.append(rows(60_000, 1))  # There is room, so it makes no call.
    daemon.start()
    assert daemon.store.status().used_bytes == size
    table.append(rows(60_001, 20_000))
    check(daemon.store.table("t"), 80_001)
    daemon.store.delete("t")
    table.append(rows(80_001, 20_000))
    held = daemon.store.status().deleted_bytes
    assert [h.nbytes for h in daemon.store.holders()] == [held]
    del table
    eventually(lambda: daemon.store.status().used_bytes == 0)


def test_a_full_store_leaves_it_whole_and_it_grows_again_once_there_is_room(launch):
    store = launch("--memory-limit", "16MiB").store
    store.create("ballast", MIB)
    store.publish("cache", {"w": np.zeros(MIB // 2, "float32")}, evictable=True)
    table = store.table("t", FIELDS)
    with pytest.raises(tensord.OutOfMemory, match="outgrow the limit"):
        table.append(rows(0, 20_000))

    def fill():
        with pytest.raises(tensord.OutOfMemory, match='append "t"'):  # noqa: PT012
            while True:
                table.append(rows(len(table), 50))
        check(table, len(table))
        assert store.status().used_bytes <= 16 * MIB
        return len(table) * ROW_BYTES

    assert fill() > 11.5 * MIB
    store.delete("ballast")
    assert fill() > 15.5 * MIB
    with pytest.raises(tensord.OutOfMemory):
        store.table("ring", {"x": (256, "int32")}, capacity=1000)
    assert [entry.name for entry in store.list()] == ["t"]


APPEND = """
import numpy as np, sys, tensord
table = tensord.connect(sys.argv[1]).table("t")
table.append({key: np.full((int(sys.argv[2]), 256), -1) if key != "text" else ["?" * 999] * 900
              for key in table.fields})
"""


def kill_appenders(daemon, count):
    """One at each step of an append. The last, which goes through all of them, is not run."""
    for point in range(1, 9):
        command = [sys.executable, "-c", APPEND, daemon.socket, str(count)]
        result = subprocess.run(
            command, env=os.environ | hooked(crash_at=point), capture_output=True
        )
        assert result.returncode == -9, result.stderr
        yield result.stderr.decode().strip().removeprefix("crashed where ")


def test_a_killed_appender_leaves_nothing(daemon):
    table = daemon.store.table("t", FIELDS)
    points = kill_appenders(daemon, 900)
    for count, point in enumerate(["a client has grown a table", "a column is appended"]):
        assert next(points) == point
        table.append(rows(count, 1), timeout=PATIENCE)
        check(table, count + 1)
    assert daemon.store.locks() == tensord.LockReport((), (), False)


@pytest.mark.parametrize(("count", "kept"), [(100, 1000), (428, 700), (5000, 0)])
def test_one_in_a_ring_takes_old_rows_along_only_if_its_batch_is_large(daemon, count, kept):
    ring = daemon.store.table("t", {"x": (256, "int32"), "y": (256, "int32")}, capacity=1000)
    ring.append({"x": rows(0, 2500)["x"], "y": rows(0, 2500)["x"]})
    assert next(kill_appenders(daemon, count)) == "a column is appended"
    assert daemon.store.list()[0].row_count == len(ring) == kept
    ring.append({"x": rows(2500, 1)["x"], "y": rows(2500, 1)["x"]})
    size = min(kept + 1, 1000)
    for column in ring[:].values():
        assert (column == rows(2501 - size, size)["x"]).all()


def test_the_daemon_may_die_as_it_grows_and_who_waits_for_it_is_listed(launch, tmp_path):
    (hold := tmp_path / "hold").touch()
    daemon = launch("--memory-limit", "8MiB")
    table = daemon.store.table("t", {"x": (256, "int32")})
    daemon.kill()
    daemon.env = hooked(wait_at="a table has grown", wait_file=hold)
    daemon.start()
    with running(sys.executable, "-c", APPEND, daemon.socket, 6000) as appender:
        eventually(lambda: "waiting where" in daemon.log)
        (lock,) = daemon.store.locks().held
        assert (lock.name, lock.key, lock.write) == ("t", "", True)
        with pytest.raises(tensord.Timeout, match=str(appender.pid)):
            table.append({"x": rows(0, 1)["x"]}, timeout=0.01)
        assert len(table) == 0
        daemon.kill()
        daemon.env = {}
        daemon.start()
        assert appender.wait(PATIENCE) == 0
    assert (table["x"].numpy() == np.full((6000, 256), -1)).all()


def test_a_removed_file_is_put_back_with_all_its_pages(daemon):
    daemon.store.table("t", FIELDS).append(rows(0, 5000))
    file = file_of(daemon)
    before = file.stat()
    file.unlink()
    eventually(lambda: daemon.store.status() and file.exists())
    assert (file.stat().st_size, file.stat().st_blocks) == (before.st_size, before.st_blocks)
    daemon.store.table("t").append(rows(5000, 5000))
    check(daemon.store.table("t"), 10_000)


@pytest.mark.parametrize("word", [-1, 2**62, 2**28, 2**20])
def test_damage_is_an_error_and_touches_no_hole(daemon, word):
    table = daemon.store.table("t", FIELDS)
    table.append(rows(0, 10))
    with open(file_of(daemon), "r+b", buffering=0) as file:
        (data,) = struct.unpack("Q", os.pread(file.fileno(), 8, 24))
        (offsets,) = struct.unpack("Q", os.pread(file.fileno(), 8, data + 64 + 16))
        blocks = os.fstat(file.fileno()).st_blocks
        reads = [
            lambda: table[-1],
            lambda: table[[-1]],
            lambda: table[:],
            lambda: pickle.dumps(table),
        ]
        for place, actions in [
            (offsets + 8 * 9, reads),
            (offsets + 8 * 10, [*reads, lambda: table.append(rows(10, 1))]),
            (0, [*reads, lambda: table["x"], lambda: table.append(rows(10, 1))]),
            (64, [lambda: table.append(rows(10, 1000))]),
        ]:
            before = os.pread(file.fileno(), 8, data + place)
            os.pwrite(file.fileno(), struct.pack("q", word + (place == 64)), data + place)
            for action in actions:
                with pytest.raises(tensord.Unavailable, match="damaged"):
                    action()
            assert daemon.store.list()[0].name == "t"
            os.pwrite(file.fileno(), before, data + place)
        assert os.fstat(file.fileno()).st_blocks == blocks
    check(table, 10)


def test_other_calls_describe_it_or_refuse_it(launch):
    daemon = launch("--metrics", "127.0.0.1:0")
    daemon.store.table("t", FIELDS).append(rows(0, 2))
    daemon.store.create("tensor", MIB)
    entry, other = (daemon.rpc.Open(pb.OpenRequest(name=name)).entry for name in ("t", "tensor"))
    assert (entry.kind, entry.segment.shm_name) == (pb.KIND_TABLE, "")
    assert [field.key for field in entry.contents.table.fields] == ["x", "text"]
    assert daemon.metrics()["tables"] == 1
    for name in ("t", "t:x"):
        assert next(daemon.rpc.Read(pb.ReadRequest(name=name))).fields[0].key == "x"
        with refused("INVALID_ARGUMENT", "a table"):
            daemon.add(name)
    for segment, needed in [
        (entry.segment, [1]),
        (entry.segment, [2**63] * 3),
        (other.segment, [1]),
    ]:
        with refused("INVALID_ARGUMENT"):
            daemon.rpc.GrowTable(pb.GrowTableRequest(segment=segment, needed_bytes=needed))
    entry.contents.table.room_bytes *= 2
    for kind, segment in [(pb.KIND_TABLE, entry.segment), (pb.KIND_TENSOR, other.segment)]:
        with refused("INVALID_ARGUMENT"):
            daemon.rpc.Commit(
                pb.CommitRequest(name="u", kind=kind, segment=segment, contents=entry.contents)
            )


def test_tensorctl(daemon, tmp_path):
    fields = {"n": ((), "uint8"), "xy": ((None, 2), "float16"), "text": str, "raw": bytes}
    daemon.store.table("t", fields).append(
        {"n": [7, 8], "xy": [[], [[0.5, np.inf]]], "text": ['ż"\n\x1b', ""], "raw": [b"\xff", b""]}
    )
    wanted = [
        {"n": 7, "xy": [], "text": 'ż"\n\x1b', "raw": [255]},
        {"n": 8, "xy": [[0.5, "Infinity"]], "text": "", "raw": []},
    ]
    python = {"env": os.environ | {"TENSORD_PYTHON": sys.executable}}
    daemon.ctl("save", "t", tmp_path / "file", "--format", "parquet", **python)
    assert "loaded u: 2 rows" in daemon.ctl("load", "u", tmp_path / "file", **python).stdout
    assert [*map(json.loads, daemon.ctl("cat", "u").stdout.splitlines())] == wanted
    assert json.loads(daemon.ctl("cat", "t", "--slice", "-1").stdout) == wanted[1]
    assert daemon.ctl("cat", "t:n").stdout == "[7, 8]\n"
    listed = json.loads(daemon.ctl("--json", "ls").stdout)[0]
    assert (listed["kind"], listed["row_count"], listed["member_count"]) == ("table", 2, 4)
    info = json.loads(daemon.ctl("--json", "info", "t").stdout)
    assert (info["row_count"], info["capacity"], info["locks"]) == (2, None, [])
    assert info["fields"][1:3] == [
        {"key": "xy", "dtype": "float16", "shape": [None, 2]},
        {"key": "text", "dtype": "str", "shape": None},
    ]
    top = daemon.ctl("top").stdout
    assert "tables: 2" in top
    assert "ROW COUNT" in top
    assert ".parquet" in daemon.ctl("save", "t", tmp_path / "x.npz", status=1).stderr

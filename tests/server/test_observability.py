"""Metrics, top and info."""

import json
import os
import pty
import re
import subprocess

import numpy as np
from harness import MIB, TENSORCTL, eventually, refused, running


def test_metrics_follow_the_store(launch):
    daemon = launch("--metrics", "127.0.0.1:0", "--memory-limit", "64MiB")
    store, odd = daemon.store, 'a"} 1 \\n'
    store.create(odd, 1)
    store.create("y", 1)
    store.publish("b", {"k": np.ones(1)})
    held = store.create("deleted", MIB)
    store.delete("deleted")
    unnamed = store.create(None, MIB)
    daemon.add("y")
    with refused("NOT_FOUND"):
        daemon.add("nothing")
    with daemon.holder("store.open('y').read()"):
        daemon.tear(odd)
        now = daemon.metrics()
    status = store.status()
    expected = {
        "memory_limit_bytes": 64 * MIB,
        "memory_used_bytes": status.used_bytes,
        "memory_deleted_bytes": status.deleted_bytes,
        "memory_unnamed_bytes": 2 * status.deleted_bytes,
        "memory_pinned_bytes": 0,
        "memory_description_bytes": status.description_bytes,
        "tensors": 2,
        "bundles": 1,
        "sessions": 2,  # The holder's, and the daemon's own.
        "locks_held": 1,
        "torn_tensors": 1,
        "recoveries_total": 0,
        "rpcs_total OK Apply": 1,
        "rpcs_total NOT_FOUND Apply": 1,
        "rpc_duration_seconds_count Apply": 2,
    }
    assert {key: now[key] for key in expected} == expected
    assert 4 * MIB < status.deleted_bytes < 5 * MIB
    assert min(now[f"memory_{part}_bytes"] for part in ("daemon", "catalog", "description")) > 0
    assert not any('"' in key for key in now)

    store.open(odd).zero_()
    store.open("y").zero_()
    daemon.kill()
    daemon.start()
    now = daemon.metrics()
    assert (now["recoveries_total"], now["torn_tensors"], now["memory_deleted_bytes"]) == (
        2,
        0,
        status.deleted_bytes,
    )
    del held, unnamed
    store.create("pooled", MIB)
    store.delete("pooled")
    now = daemon.metrics()
    assert now["memory_deleted_bytes"] == 0
    assert now["memory_pooled_bytes"] > 4 * MIB


def test_top_and_info_show_memory_and_holders(daemon):
    for name, size in [("a-small", 1), ("z-large", MIB), ("broken", 2)]:
        daemon.store.create(name, size)
    daemon.store.publish("model", {key: np.ones(9) for key in "pqr"})
    daemon.tear("broken")
    with (
        daemon.holder("store.bundle('model').read()") as reader,
        daemon.holder("store.open('a-small').write()") as writer,
    ):

        def top():
            return json.loads(daemon.ctl("--json", "top").stdout)

        eventually(lambda: min(lock["held_seconds"] for lock in top()["locks"]) >= 1)
        report = top()
        assert [entry["name"] for entry in report["largest"]] == [
            "z-large",
            "model",
            "broken",
            "a-small",
        ]
        assert report["torn"] == ["broken"]
        assert {
            (lock["lock"], lock["storages"], lock["mode"], lock["holder"].split()[1])
            for lock in report["locks"]
        } == {
            ("model:p", 3, "read", str(reader.pid)),
            ("a-small", 1, "write", str(writer.pid)),
        }
        assert re.search(rf"a-small +1 +write +\d+ +pid {writer.pid} ", daemon.ctl("top").stdout)
        assert re.search(
            rf"model:q +1 +read +\d+ +pid {reader.pid} ", daemon.ctl("info", "model:q").stdout
        )
        assert re.search(r"model:p +3 +read", daemon.ctl("info", "model").stdout)
        assert "HOLDER" not in daemon.ctl("info", "z-large").stdout
    assert top()["locks"] == []


def test_a_holder_cannot_drive_the_terminal(daemon):
    daemon.store.create("x", 1)
    rename = r"open('/proc/self/comm', 'wb', 0).write(b'\x1b]0;x\x07\n\x9b')"
    with daemon.holder(f"{rename} and store.open('x').write()"):
        for command in (["top"], ["info", "x"]):
            text = daemon.ctl(*command).stdout
            assert "]0;x" in text
            assert text.replace("\n", "").isprintable()


def test_top_redraws_on_a_terminal(daemon):
    ours, theirs = pty.openpty()
    with running(
        TENSORCTL, "--socket", daemon.socket, "top", stdout=theirs, stdin=subprocess.DEVNULL
    ):
        os.close(theirs)
        screen = b""
        while b"tensors: 0" not in screen:
            screen += os.read(ours, 9999)
        daemon.store.create("newcomer", 1)
        while b"newcomer" not in screen:
            screen += os.read(ours, 9999)
    os.close(ours)
    assert screen.count(b"\x1b[H") >= 2

"""The units, and the daemon's side of systemd's protocols. scripts/test-guest runs them."""

import os
import re
import shutil
import signal
import socket

import numpy as np
import pytest
from harness import PATIENCE, SOURCE, TENSORCTL, TENSORD, run, running

UNITS = SOURCE / "deploy/systemd"


def settings(unit):
    return [line for line in (UNITS / unit).read_text().splitlines() if re.match(r"\w+=", line)]


@pytest.mark.parametrize(
    "unit",
    [
        "tensord.service",
        "tensord@acme.service",
        "tensord-nvidia.service",
        "tensord-preload.service",
    ],
)
def test_the_units_verify(tmp_path, unit):
    for file in UNITS.glob("*.service"):
        text = re.sub("ExecStart=(\\w+)", f"ExecStart={TENSORD.parent}/\\1", file.read_text())
        (tmp_path / file.name).write_text(text)
    result = run(
        "systemd-analyze",
        "verify",
        "--man=no",
        unit,
        env={"SYSTEMD_UNIT_PATH": f"{tmp_path}:", "PATH": os.environ["PATH"]},
    )
    complaints = [
        line for line in (result.stdout + result.stderr).splitlines() if "tensord" in line
    ]
    if int(run("systemd-analyze", "--version").stdout.split()[1]) < 254:
        newer = "Unknown key.* 'FileDescriptorStorePreserve'.* ignoring"
        complaints = [line for line in complaints if not re.search(newer, line)]
    assert complaints == []


def test_the_unit_is_hardened_and_the_template_is_the_same():
    run(
        "systemd-analyze", "security", "--offline=true", "--threshold=20", UNITS / "tensord.service"
    )
    template = "\n".join(settings("tensord@.service"))
    template = (
        template.replace("tensord-%i", "tensord").replace(" for %i", "").replace("%i", "tensord")
    )
    assert template.splitlines() == settings("tensord.service")


def test_each_unit_has_a_private_data_folder_and_time_to_write_to_it():
    assert "StateDirectory=tensord-%i" in settings("tensord@.service")
    unit = dict(line.split("=", 1) for line in settings("tensord.service"))
    assert (unit["StateDirectory"], unit["StateDirectoryMode"]) == ("tensord", "0700")
    assert "--data-dir" not in unit["ExecStart"]
    assert unit["TimeoutStopSec"] == "10min"


def test_the_configurations_data_folder_wins_over_the_units(launch, tmp_path):
    env = {"STATE_DIRECTORY": str(tmp_path / "units")}
    assert launch(env=env).store.status().data_dir == env["STATE_DIRECTORY"]
    (tmp_path / "tensord.toml").write_text('data_dir = "chosen"')
    daemon = launch("--config", tmp_path / "tensord.toml", env=env)
    assert daemon.store.status().data_dir == str(tmp_path / "chosen")


def test_the_unit_allows_every_system_call_that_the_daemon_makes(launch, token_file, tmp_path):
    def expand(name):
        lines = run("systemd-analyze", "syscall-filter", name).stdout.splitlines()[1:]
        words = [line.strip() for line in lines if line.strip() and "#" not in line]
        return {call for word in words for call in (expand(word) if word[0] == "@" else [word])}

    trace = tmp_path / "trace"
    flags = [
        "--group",
        str(os.getegid()),
        "--listen",
        "127.0.0.1:0",
        "--token-file",
        token_file,
        "--metrics",
        "127.0.0.1:0",
    ]
    env = {"STATE_DIRECTORY": str(tmp_path / "data")}
    daemon = launch(*flags, env=env, prefix=["strace", "-f", "-o", trace])
    daemon.store.publish("run", {"w": np.zeros(2**21)}, persist=True)
    daemon.store.flush("run")
    daemon.store.delete("run")
    daemon.store.create("x", 2**22)
    daemon.add("x")
    daemon.write("x", daemon.read("x"))
    daemon.ctl("pull", "x", "--from", daemon.address, "--token-file", token_file)
    daemon.store.shutdown()
    daemon.process.wait(PATIENCE)
    daemon.prefix = ()
    made = set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.M))
    assert {"fallocate", "sync_file_range"} <= made
    assert "SystemCallFilter=@system-service" in settings("tensord.service")
    assert made - expand("@system-service") == set()


def test_notify_watchdog_and_journal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("n")
    manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    manager.bind(str(folder / "notify"))
    manager.settimeout(PATIENCE)
    journal, stream = socket.socketpair()
    identity = os.fstat(stream.fileno())
    env = {
        "NOTIFY_SOCKET": folder / "notify",
        "WATCHDOG_USEC": "60000",
        "JOURNAL_STREAM": f"{identity.st_dev}:{identity.st_ino}",
    }
    flags = ["--socket", folder / "s"]
    with (
        manager,
        journal,
        stream,
        running(TENSORD, *flags, "--memory-limit", "900TiB", env=env, stderr=stream) as daemon,
    ):
        assert manager.recv(999).startswith(b"READY=1\nSTATUS=Serving on ")
        run(TENSORCTL, *flags, "status")
        assert [manager.recv(999) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        daemon.send_signal(signal.SIGTERM)
        while (message := manager.recv(999)) == b"WATCHDOG=1":
            pass
        assert message == b"STOPPING=1"
        assert daemon.wait(PATIENCE) == 0
        lines = journal.recv(9999).decode().splitlines()
        with running(TENSORD, *flags, env=env, stderr=stream) as again:
            while not manager.recv(999).startswith(b"READY"):
                pass
            run(TENSORCTL, *flags, "shutdown", "--purge")
            again.wait(PATIENCE)
    assert lines[0].startswith("<4>lowered --memory-limit")
    assert lines[-1].startswith("<6>stopped")
    shutil.rmtree(folder)

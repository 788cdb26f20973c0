"""The package's life: the release is installed, today's replaces it, and that is removed."""

import random
import re
from pathlib import Path

from guest import attempt, client, create, persist, sh, show, write_safetensors

CONFIGURATION = Path("/etc/tensord/tensord.toml")


def write_npy(path, data):
    header = repr({"descr": "|u1", "fortran_order": False, "shape": (len(data),)}).ljust(117) + "\n"
    Path(path).write_bytes(b"\x93NUMPY\x01\x00\x76\x00" + header.encode() + data)


def bytes_of(name):
    sh(f"tensorctl save {name} /tmp/saved.npy")
    return Path("/tmp/saved.npy").read_bytes().split(b"\n", 1)[1]


def test_upgrade_from_the_release_under_a_client_that_holds_a_lock(package):
    sh("dpkg --purge tensord && rm /guest/installed && dpkg --install /guest/release.deb")
    assert show("tensord", "ActiveState") == "inactive"
    sh(f"echo 'memory_limit = \"300MiB\"' >>{CONFIGURATION} && systemctl start tensord")
    daemon = show("tensord", "MainPID")

    sizes = {"small": 1000, "large": 9_000_001, "model:w": 3_000_003}
    data = {name: random.Random(size).randbytes(size) for name, size in sizes.items()}
    for name in ("small", "large"):
        write_npy("/tmp/source.npy", data[name])
        sh(f"tensorctl load {name} /tmp/source.npy")
    write_safetensors("/tmp/source.safetensors", data["model:w"])
    sh("tensorctl load model /tmp/source.safetensors")
    create("counter", 40)

    with client("release") as old:
        old.do("lock counter")
        old.do("add counter")
        sh("dpkg --force-confold --install /guest/today.deb")

        assert show("tensord", "ActiveState") == "active"
        assert show("tensord", "MainPID") != daemon
        assert re.search(r"libtensord.*\(deleted\)", sh(f"cat /proc/{old.process.pid}/maps"))
        assert f"pid {old.process.pid}" in sh("tensorctl info counter")
        old.do("unlock counter")
        old.do("add counter")

    assert "300.0 MiB" in sh("tensorctl status")
    assert "/var/lib/tensord" in sh("tensorctl status")
    for _ in range(2):  # The second daemon reads what the first has made of the release's catalog.
        assert sh("tensorctl cat counter") == "[42]"
        assert [name for name in data if bytes_of(name) != data[name]] == []
        sh("systemctl restart tensord")


def test_removal_stops_and_disables_the_daemon(package):
    sh("systemctl enable --now tensord")
    sh("rm /guest/installed && dpkg --purge tensord")
    assert show("tensord", "ActiveState") == "inactive"
    assert attempt("ls /etc/systemd/system/*/tensord*").stdout == ""
    assert not CONFIGURATION.exists()
    assert not Path("/run/tensord").exists()


def test_a_purge_of_the_package_leaves_the_bundles_on_disk(service):
    persist("run", b"\4\5")
    assert "/var/lib/tensord are kept" in sh("rm /guest/installed && dpkg --purge tensord")
    sh("rm -r /dev/shm/tensord-* && dpkg --install /guest/today.deb && touch /guest/installed")
    sh("systemctl start tensord")
    assert sh("tensorctl cat run:w") == "[4, 5]"

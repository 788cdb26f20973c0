"""Bytes that the release wrote open whole. `scripts/test-upgrade --record` made the archive.

If a change fails a test here, it needs a migration, not a new recording.
"""

import mmap
import os
import tarfile
from pathlib import Path

import contents
import pytest
from harness import Daemon

ARCHIVE = Path(__file__).with_name("d97e989.tar.xz")
SHM = Path("/dev/shm")


def instance_name(socket):
    """What the release calls a daemon's folder in /dev/shm. Its segments' names start with it."""
    fnv1a = 0xCBF29CE484222325
    for byte in os.fsencode(f"{os.geteuid()}:{socket.resolve()}"):
        fnv1a = (fnv1a ^ byte) * 0x100000001B3 % 2**64
    return f"tensord-{fnv1a:016x}"


def unpack(prefix, destination):
    """Writes each member whose name starts with `prefix` to the path `destination` + the rest."""
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.name.startswith(prefix):
                path = Path(destination + member.name.removeprefix(prefix))
                path.parent.mkdir(mode=0o700, exist_ok=True)
                path.touch(mode=0o600)
                path.write_bytes(archive.extractfile(member).read())


@pytest.fixture
def files(tmp_path):
    unpack("files/", f"{tmp_path}/")
    return tmp_path


@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the segments were written with pages of 4 KiB")
def test_a_store_opens_whole(files):
    daemon = Daemon("--memory-limit", "1GiB")
    unpack("instance", str(SHM / instance_name(daemon.socket)))
    daemon.start()
    try:
        contents.check_store(daemon.store, files)
        assert "error" not in daemon.log
        assert "warning" not in daemon.log
    finally:
        daemon.close()


def test_saved_files_load_whole(daemon, files):
    contents.check_files(daemon.store, files)

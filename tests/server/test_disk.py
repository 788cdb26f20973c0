"""persist and flush: what is served after a reboot, and what a bad disk or a bad file does."""

import contextlib
import os
import shutil
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
import xxhash
from checkpoints import files, in_memory, load, names, save
from harness import MIB, PATIENCE, TENSORD, eventually, hooked, run, running


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def daemon(launch, data):
    return launch("--data-dir", data, "--metrics", "127.0.0.1:0")


@pytest.fixture
def held_at(launch, data, tmp_path):
    """Starts a daemon that waits at a point for as long as its `hold` file exists."""
    hold = tmp_path / "hold"

    def start(point, *flags):
        hold.touch()
        daemon = launch("--data-dir", data, *flags, env=hooked(wait_at=point, wait_file=hold))
        daemon.hold = hold
        return daemon

    yield start
    hold.unlink(missing_ok=True)


def await_hold(daemon):
    eventually(lambda: "waiting where" in daemon.log)


def reboot(daemon):
    daemon.lose_memory()
    daemon.start()


def test_a_reboot_keeps_order_ties_strides_metadata_and_the_version(daemon, data):
    store, chance = daemon.store, np.random.default_rng(0)
    base = chance.random((700, 500))
    state = {"z": base, "tied": base[3:, ::2].T, "none": np.ones((0, 2)), "step": 7, "id": "é\0"}
    state["small"] = [chance.integers(0, 255, size, "uint8") for size in range(200)]
    name = "../a/b é" + "x" * 200
    version = store.publish(name, state, {"note": "text"}, persist=True, keep=3)
    store.publish("empty", {}, persist=True)
    assert (store.flush(name), store.flush("empty")) == (version, version + 1)
    before = store.bundle(name)
    reboot(daemon)
    entry = store.list()[0]
    assert (entry.only_on_disk, entry.disk_version, entry.keep) == (True, version, 3)
    status = store.status()
    assert (status.used_bytes, status.bundle_count, status.data_dir) == (0, 2, str(data))
    assert status.disk_bytes == sum(path.stat().st_size for path in data.iterdir())
    after = store.bundle(name)
    assert (after.version, after.metadata, list(after)) == (version, before.metadata, list(before))
    np.testing.assert_equal(after.state(), state)
    assert after["tied"].stride() == before["tied"].stride()
    assert np.shares_memory(after["z"].numpy(), after["tied"].numpy())
    assert len(store.bundle("empty")) == 0


def test_a_name_on_disk_is_a_name_like_any_other(daemon, data):
    store = daemon.store
    versions = {name: save(store, name, 1, persist=True) for name in "aceg"}
    store.shutdown(purge=True)
    daemon.process.wait(PATIENCE)
    daemon.start()
    for name in "bd":
        store.create(name, 1)
    page = daemon.rpc.List(pb.ListRequest(page_size=3, page_token="a"))
    assert ([each.name for each in page.listings], page.next_page_token) == (list("bcd"), "d")
    for take in (store.create, store.channel, store.put):
        with pytest.raises(tensord.AlreadyExists, match="taken by a bundle"):
            take("a", 1)
    with pytest.raises(tensord.Conflict):
        save(store, "a", 2, if_version=0)
    with pytest.raises(tensord.Timeout):
        store.bundle("a", newer_than=versions["a"])
    assert (store.versions("a"), store.flush("a")) == ([versions["a"]], versions["a"])
    store.delete("c")
    assert in_memory(store) == ["b", "d"]
    assert store.open_many(["e:w", "b", "g:w"], readonly=True)["g:w"][0].item() == 1
    assert store.get_or_publish("e", pytest.fail).version == versions["e"]
    version = save(store, "a", 2, if_version=versions["a"])
    assert store.flush("a") == version
    save(store, "g", 2, persist=False)
    reboot(daemon)
    assert (names(store), load(store, "a"), len(files(data))) == (["a", "e"], 2, 2)


def test_a_slow_disk_holds_up_no_save_skips_versions_and_numbers_still_rise(held_at):
    daemon = held_at("a bundle's file is synced")
    store = daemon.store
    first = save(store, "run", 1, persist=True)
    await_hold(daemon)
    last = max(save(store, "run", value) for value in range(2, 10))
    with pytest.raises(tensord.Timeout, match="not on disk yet"):
        store.flush("run", timeout=0)
    status = store.status()
    assert (status.used_bytes // MIB, store.list()[0].disk_version) == (2, 0)
    assert [holder.process for holder in status.holders] == ["the writer of the data folder"]
    daemon.hold.unlink()
    assert store.flush("run") == last > first
    assert daemon.log.count("waiting where") == 2
    daemon.hold.touch()
    lost = save(store, "run", 10)
    reboot(daemon)
    assert (load(store, "run"), store.versions("run")) == (9, [last])
    assert save(store, "run", 11) > lost


@pytest.mark.parametrize("end", ["delete", "no persist"])
def test_a_write_that_is_overtaken_by_the_end_of_persist_leaves_no_file(held_at, data, end):
    daemon = held_at("a bundle's file is synced")
    store = daemon.store
    save(store, "run", 1, persist=True)
    await_hold(daemon)
    store.delete("run") if end == "delete" else save(store, "run", 2, persist=False)
    save(store, "other", 3, persist=True)
    daemon.hold.unlink()
    store.flush("other")
    assert [path.name.split("-")[0] for path in data.iterdir()] == ["other"]


def test_a_stop_waits_for_the_disk_and_serves_meanwhile(held_at):
    daemon = held_at("a piece of a bundle is written")
    save(daemon.store, "run", 1, persist=True)
    await_hold(daemon)
    state = daemon.state
    daemon.process.send_signal(signal.SIGTERM)
    eventually(lambda: 'stopping once "run" is on disk' in daemon.log)
    save(daemon.store, "run", 2)
    daemon.hold.unlink()
    assert daemon.process.wait(PATIENCE) == 0
    daemon.start()
    assert daemon.state == state
    reboot(daemon)
    assert load(daemon.store, "run") == 2


@pytest.mark.parametrize("meanwhile", ["nothing", "publish", "delete"])
def test_many_openers_share_one_reading_which_a_change_overtakes(held_at, meanwhile):
    daemon = held_at("a piece of a bundle is read back")
    store = daemon.store
    save(store, "run", 1, persist=True)
    store.flush("run")
    reboot(daemon)
    with ThreadPoolExecutor() as threads:
        openers = [threads.submit(load, store, "run") for _ in range(4)]
        await_hold(daemon)
        if meanwhile == "publish":
            save(store, "run", 2)
            store.flush("run")
        if meanwhile == "delete":
            store.delete("run")
        daemon.hold.unlink()
    outcomes = {type(each.exception()) if each.exception() else each.result() for each in openers}
    assert outcomes == {{"nothing": 1, "publish": 2, "delete": tensord.NotFound}[meanwhile]}
    assert daemon.log.count("waiting where") == 1
    assert store.status().used_bytes // MIB == (meanwhile != "delete")


def test_a_tight_store_waits_for_the_version_that_only_the_writer_keeps(held_at):
    daemon = held_at("a bundle's file is synced", "--memory-limit", "10MiB")
    store = daemon.store
    save(store, "run", 1, 4 * MIB, persist=True)
    await_hold(daemon)
    save(store, "run", 2, 4 * MIB)
    with ThreadPoolExecutor() as threads:
        third = threads.submit(save, store, "run", 3, 4 * MIB)
        with pytest.raises(TimeoutError):
            third.result(0.2)
        daemon.hold.unlink()
    assert store.flush("run") == third.result()


@pytest.fixture
def small_disk(data):
    """The prefix of a command whose data folder has 8 MiB, and where we see that folder."""
    data.mkdir()
    script = f"mount -t tmpfs -o size=8m tmpfs {data} && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running("unshare", "--mount", "sh", "-c", script, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to unshare and mount")
        enter = ["nsenter", "--mount", f"--target={holder.pid}"]
        yield enter, Path(f"/proc/{holder.pid}/root{data}")


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_bad_disk_is_an_error_a_line_and_a_metric_and_keeps_the_last_file(
    small_disk, launch, data, fault
):
    enter, seen = small_disk
    daemon = launch("--data-dir", data, "--metrics", "127.0.0.1:0", prefix=enter)
    store = daemon.store
    good = save(store, "run", 1, 2 * MIB, persist=True)
    store.flush("run")

    def set_fault(is_on):
        if fault == "full":
            (seen / "hog").write_bytes(bytes(5 * MIB if is_on else 0))
        else:  # The daemon may be closing a file.
            command = [*enter, "mount", "-o", f"remount,bind,{'ro' if is_on else 'rw'}", data]
            eventually(lambda: subprocess.run(command, capture_output=True).returncode == 0)

    set_fault(True)
    error, text = (tensord.OutOfMemory, "No space left")
    if fault == "read-only":
        error, text = tensord.PermissionDenied, "Read-only file system"
        with pytest.raises(error, match=text):
            store.delete("run")
    for value in (2, 3):
        save(store, "run", value, 2 * MIB)
        with pytest.raises(error, match=text):
            store.flush("run")
    metrics = daemon.metrics()
    assert (metrics["disk_unwritten"], metrics["disk_writes_total"]) == (1, 1)
    assert (metrics["disk_failures_total"] >= 2, daemon.log.count(text)) == (True, 1)
    reboot(daemon)
    assert (load(store, "run"), store.versions("run")) == (1, [good])
    version = save(store, "run", 4, 2 * MIB)
    eventually(lambda: text in daemon.log)
    set_fault(False)
    eventually(lambda: store.list()[0].disk_version == version)  # Nobody has asked again.


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_damage_anywhere_is_named_and_set_aside_and_the_rest_are_served(daemon, data):
    store = daemon.store
    # Each field of the head but its format, the name, the manifest, the data and the checksum.
    positions = [0, *range(12, 80, 4), 81, 100, -2000, -9, -1]
    cuts = [0, 40, 90, 1000]
    broken = [f"f{i:02}" for i in range(len(positions) + len(cuts))]
    for name in [*broken, "good"]:
        save(store, name, 1, 5000, persist=True)
    store.flush("good")
    daemon.lose_memory()
    paths = files(data)[:-1]
    for path, position in zip(paths, positions, strict=False):
        flip(path, position)
    for path, size in zip(paths[len(positions) :], cuts, strict=True):
        os.truncate(path, size)
    contents = sorted(path.read_bytes() for path in paths)
    daemon.start()
    assert len(names(store)) == 5
    for name in names(store)[:-1]:
        with pytest.raises(tensord.Unavailable, match=r"is damaged: .* it is set aside as"):
            store.bundle(name)
    assert (names(store), load(store, "good")) == (["good"], 1)
    assert all(f'"{path}" is damaged' in daemon.log for path in paths)
    assert sorted(path.read_bytes() for path in data.glob("*.aside-*")) == contents
    assert daemon.metrics()["disk_set_aside_total"] == len(paths)
    assert store.status().used_bytes < MIB / 8


def test_a_file_that_cannot_be_served_is_never_replaced(daemon, data):
    store = daemon.store
    save(store, "run", 1, persist=True)
    store.flush("run")
    daemon.lose_memory()
    [path] = files(data)
    shutil.copy(path, data / "run (copy).bundle")
    flip(path, 9)
    newer = path.read_bytes()
    daemon.start()
    assert names(store) == []
    assert "has format 257 but this release reads up to 1" in daemon.log
    assert f'it has "run", so it must be "{path}"' in daemon.log
    save(store, "run", 2, persist=True)
    store.flush("run")
    assert [each.read_bytes() for each in data.glob("*.aside-*")] == [newer]


def test_format_1_is_as_the_manual_says(launch, data):
    storage = pb.Storage(lock_slot=5, byte_offset=128, byte_size=4)
    member = pb.Member(key="w", storage=storage, dtype=pb.D_TYPE_INT16, shape=[2], strides=[1])
    contents = pb.Contents(members=[member], metadata={"k": "v"})
    manifest = pb.Manifest(kind=pb.KIND_BUNDLE, contents=contents).SerializeToString()
    values, checksum = struct.pack("<2h", 7, -8), xxhash.xxh3_64_intdigest
    fields = [b"tensordB", 1, 3, len(manifest), len(values), 1, 99, 41, 2, 1, checksum(manifest)]
    head = struct.pack("<8s2I5Q2IQ", *fields)
    head += struct.pack("<Q", checksum(head + b"a/b"))
    data.mkdir()
    body = manifest + values + struct.pack("<Q", checksum(manifest + values))
    (data / "a_b-e620c3190468cf61.bundle").write_bytes(head + b"a/b" + body)
    store = launch("--data-dir", data).store
    bundle, entry = store.bundle("a/b"), store.list()[0]
    assert (bundle["w"].tolist(), bundle.metadata, bundle.version) == ([7, -8], {"k": "v"}, 41)
    assert (entry.keep, entry.persist, entry.evictable) == (2, True, True)


def test_files_of_other_stores_may_be_copied_in(launch, daemon, data, tmp_path):
    other = launch("--data-dir", tmp_path / "other").store
    for store, value in ((daemon.store, 1), (other, 2)):
        versions = [save(store, name, value, persist=True) for name in (f"own{value}", "both")]
        store.flush("both")
    assert versions == [1, 2]
    daemon.kill()
    shutil.copytree(tmp_path / "other", data, dirs_exist_ok=True)
    daemon.start()
    store = daemon.store
    store.flush("both")
    for _ in range(2):
        assert [load(store, name) for name in ("both", "own1", "own2")] == [1, 1, 2]
        assert len({store.versions(name)[0] for name in names(store)}) == 3
        reboot(daemon)


def test_a_removed_file_or_folder_is_written_again_by_a_flush(daemon, data):
    save(daemon.store, "run", 1, persist=True)
    daemon.store.flush("run")
    shutil.rmtree(data)
    daemon.store.flush("run")
    reboot(daemon)
    assert load(daemon.store, "run") == 1


def test_a_bundle_whose_segments_were_removed_comes_from_disk(daemon):
    for value in (1, 2):
        version = save(daemon.store, "run", value, persist=True, keep=2)
    daemon.store.flush("run")
    state = daemon.state
    daemon.kill()
    for path in state.parent.glob(state.name + "-*"):
        path.unlink()
    daemon.start()
    assert (load(daemon.store, "run"), daemon.store.versions("run")) == (2, [version])


def test_a_bundle_that_is_torn_does_not_take_a_whole_ones_place(daemon):
    store = daemon.store
    save(store, "run", 1, persist=True)
    store.flush("run")
    staged = store.stage("run", {"w": (4, "uint8")})
    with contextlib.suppress(KeyboardInterrupt), staged.write():
        staged.commit()
        raise KeyboardInterrupt
    with pytest.raises(tensord.Torn):
        store.flush("run")
    reboot(daemon)
    assert load(store, "run") == 1


def test_the_sockets_folder_will_do(daemon):
    daemon.kill()
    daemon.start("--data-dir", daemon.folder)
    assert save(daemon.store, "run", 1, persist=True) == daemon.store.flush("run")


def test_a_folder_has_one_daemon_and_a_daemon_without_one_says_so(daemon, data, tmp_path):
    store = daemon.store
    save(store, "run", 1, persist=True)
    (tmp_path / "file").touch()
    for folder, status, text in [
        (data, 1, "another daemon has it"),
        (tmp_path / "file", 2, "is not a folder"),
        ("/proc/none", 1, "cannot create"),
    ]:
        result = run(TENSORD, "--socket", tmp_path / "s", "--data-dir", folder, status=status)
        assert text in result.stderr
    with running(TENSORD, "--socket", tmp_path / "s"):
        eventually((tmp_path / "s").exists)
        tensord.connect(tmp_path / "s").shutdown(purge=True)
    daemon.kill()
    daemon.start("--log-level", "info")
    for call in (lambda: save(store, "run", 2), lambda: store.flush("run")):
        with pytest.raises(tensord.Unsupported, match="--data-dir"):
            call()
    assert load(store, "run") == 1
    save(store, "run", 3, persist=False)
    daemon.kill()
    daemon.start()
    assert (load(store, "run"), files(data)) == (3, [])

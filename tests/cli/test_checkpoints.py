"""tensorctl on bundles that keep versions, persist or can be evicted."""

import json
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest
from harness import BUILD, PATIENCE


@pytest.fixture
def daemon(launch, tmp_path):
    """One with a data folder, whose writes wait for as long as the file "gate" exists."""
    hook = {
        "LD_PRELOAD": str(BUILD / "lib/libcrash_hook.so"),
        "TENSORD_TEST_WAIT_AT": "a bundle's file is synced",
        "TENSORD_TEST_WAIT_FILE": str(tmp_path / "gate"),
    }
    yield launch("--data-dir", tmp_path / "data", env=hook)
    (tmp_path / "gate").unlink(missing_ok=True)


@pytest.fixture
def load(daemon, tmp_path):
    """Loads "run", whose member "w" is [value], and returns its version."""

    def load(value, *flags):
        np.savez(tmp_path / "in.npz", w=[value])
        return report(daemon, "load", "run", tmp_path / "in.npz", *flags)["version"]

    return load


def report(daemon, *words):
    return json.loads(daemon.ctl("--json", *words).stdout)


def settings(daemon):
    (entry,) = daemon.store.list("run")
    return entry.keep, entry.persist, entry.evictable


def table(text):
    """Its rows by their first cell, with the headings as keys."""
    headings, *rows = (re.split("  +", line) for line in text.splitlines())
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def leave_only_the_files(daemon):
    daemon.ctl("shutdown", "--purge")
    daemon.process.wait(PATIENCE)
    daemon.start()


def test_versions_and_rollback(daemon, load):
    _, second, third, fourth = load(1, "--keep", "3"), load(2), load(3), load(4)
    assert daemon.ctl("versions", "run").stdout == f"{second}\n{third}\n{fourth}\n"

    fifth = report(daemon, "rollback", "run", second)["version"]
    assert daemon.ctl("cat", "run:w").stdout == "[2]\n"
    assert report(daemon, "versions", "run")[-2:] == [fourth, fifth]

    said = daemon.ctl("rollback", "run").stdout
    assert said == f"rolled back run: 1 tensor, 8 B, version {daemon.store.bundle('run').version}\n"
    assert daemon.ctl("cat", "run:w").stdout == "[4]\n"


def test_a_setting_stays_until_it_is_given_again(daemon, load):
    for flags, expected in [
        ("", (1, False, False)),
        ("--keep 2 --persist --evictable", (2, True, True)),
        ("", (2, True, True)),
        ("--no-persist", (2, False, True)),
        ("--no-evictable", (2, False, False)),
        ("--keep 1", (1, False, False)),
    ]:
        load(0, *flags.split())
        assert settings(daemon) == expected


def test_the_settings_reach_the_python_helper(daemon, load, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORD_PYTHON", sys.executable)
    load(1, "--evictable")
    with zipfile.ZipFile(tmp_path / "in.pt", "w") as file:  # It spares an import of PyTorch.
        file.writestr("in/data.pkl", pickle.dumps({"step": 1, "seed": 2}, protocol=2))
        file.writestr("in/version", "3")
    daemon.ctl("load", "run", tmp_path / "in.pt", "--keep", "3", "--persist", "--skip", "seed")
    assert settings(daemon) == (3, True, True)
    assert daemon.store.bundle("run").state() == {"step": 1}
    daemon.ctl("load", "run", tmp_path / "in.pt", "--no-evictable")
    assert settings(daemon) == (3, True, False)


def test_flush_waits_for_the_disk(daemon, load, tmp_path):
    first = load(1, "--persist")
    assert daemon.ctl("flush", "run").stdout == f"flushed run: version {first} is on disk\n"

    (tmp_path / "gate").touch()
    second = load(2)
    for seconds in ("0", "0.05"):
        failure = daemon.ctl("flush", "run", "--timeout", seconds, status=1).stderr
        assert f"version {second} is not on disk yet" in failure
    described = report(daemon, "info", "run")
    assert (described["version"], described["disk_version"]) == (second, first)

    (tmp_path / "gate").unlink()
    assert report(daemon, "flush", "run") == {"name": "run", "version": second}
    assert report(daemon, "flush", "run", "--timeout", "0")["version"] == second


def test_the_reports_show_versions_and_disk(daemon, load, tmp_path):
    load(1)
    assert "KEEP" not in daemon.ctl("ls").stdout + daemon.ctl("top").stdout
    daemon.ctl("create", "plain", "--shape", "1")
    versions = [load(2, "--keep", "2", "--persist", "--evictable"), load(3)]
    daemon.ctl("flush", "run")

    facts = {"keep": 2, "persist": True, "disk_version": versions[1], "evictable": True}
    plain, run = report(daemon, "ls")
    assert run.items() >= (facts | {"only_on_disk": False}).items()
    assert [plain[key] for key in facts] == [None, False, None, False]
    assert report(daemon, "info", "run").items() >= (facts | {"versions": versions}).items()
    row = table(daemon.ctl("ls").stdout)["run"]
    assert list(row.items())[-4:] == [
        ("KEEP", "2"),
        ("PERSIST", "yes"),
        ("DISK VERSION", str(versions[1])),
        ("EVICTABLE", "yes"),
    ]

    (file,) = (tmp_path / "data").iterdir()
    status = report(daemon, "status")
    assert (status["data_dir"], status["disk_bytes"]) == (str(file.parent), file.stat().st_size)
    assert status["earlier_bytes"] == daemon.store.status().earlier_bytes > 0
    summary, largest, *_ = daemon.ctl("top").stdout.split("\n\n")
    assert re.search(r", [1-9][\d.]* \w+ in earlier versions\n", summary)
    assert f"disk: {file.stat().st_size} B in {file.parent}, bundles only there: 0" in summary
    assert table(largest)["run"]["KEEP"] == "2"


def test_a_daemon_without_a_data_folder(launch, tmp_path):
    daemon = launch()
    assert report(daemon, "status")["data_dir"] is None
    assert "disk" not in daemon.ctl("top").stdout
    np.savez(tmp_path / "in.npz", w=[1])
    failure = daemon.ctl("load", "run", tmp_path / "in.npz", "--persist", status=1).stderr
    assert "--data-dir" in failure


def test_listing_leaves_a_bundle_on_disk(daemon, load):
    version = load(1, "--persist")
    leave_only_the_files(daemon)
    assert table(daemon.ctl("ls").stdout)["run"]["ONLY ON DISK"] == "yes"
    top = report(daemon, "top")
    assert (top["only_on_disk_count"], top["largest"]) == (1, [])
    assert report(daemon, "versions", "run") == [version]
    assert report(daemon, "flush", "run")["version"] == version
    daemon.ctl("status")
    daemon.ctl("holders")
    assert daemon.store.list()[0].only_on_disk


@pytest.mark.parametrize("is_only_on_disk", [False, True])
def test_a_sealed_bundle_can_be_read_in_every_way(daemon, load, tmp_path, is_only_on_disk):
    def read(*words):
        if is_only_on_disk:
            leave_only_the_files(daemon)
        return report(daemon, *words)

    load(7, "--persist")
    assert read("info", "run")["members"][0]["key"] == "w"
    assert read("info", "run:w")["shape"] == [1]
    assert read("cat", "run:w")["data"] == [7]
    read("save", "run:w", tmp_path / "out.npy")
    read("save", "run", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npy") == np.load(tmp_path / "out.npz")["w"] == 7
    read("create", "sum", "--shape", "1", "--fill", "1")
    daemon.ctl("op", "sum", "add_", "@run:w")
    assert daemon.ctl("cat", "sum").stdout == "[8.0]\n"


@pytest.mark.parametrize("flag", ["--keep=2", "--persist", "--evictable"])
def test_an_op_on_a_sealed_bundle_says_why_not(daemon, load, flag):
    load(1, flag)
    failure = daemon.ctl("op", "run:w", "add_", "1", status=1).stderr
    assert '"run" has keep, persist or evictable, so it can only be read; save it' in failure
    assert daemon.ctl("cat", "run:w").stdout == "[1]\n"


def test_what_is_refused_changes_nothing(daemon, load, tmp_path):
    versions = [load(1, "--keep", "2"), load(2)]
    reload = "load", "run", tmp_path / "in.npz"
    for words, status, cause in [
        (("rollback", "run", ""), 2, "not a version"),
        (("rollback", "run", "-1"), 2, "not a version"),
        (("rollback", "run", "0"), 1, "version 0"),
        (("rollback", "run", versions[1] + 1), 1, f"version {versions[1] + 1}"),
        (("versions", "absent"), 1, '"absent"'),
        (("flush", "run"), 1, "persist"),
        *((("flush", "run", "--timeout", t), 2, "not a timeout") for t in ("", "-1", "nan", "5s")),
        ((*reload, "--keep", ""), 2, "not a whole number"),
        ((*reload, "--keep", "0"), 1, "must be from 1"),
        ((*reload, "--persist", "--no-persist"), 2, "excludes"),
        ((*reload, "--persist=false"), 2, "persist"),
        ((*reload, "--atomic"), 1, "atomic"),
    ]:
        result = daemon.ctl(*words, status=status)
        assert (result.stdout, result.stderr.count("\n")) == ("", 1)
        assert cause in result.stderr
    assert list(daemon.store.versions("run")) == versions

"""The GPU check says what happened: when simulated, with no GPU, and when tests go wrong."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

# A stand-in for bin/cuda_tests, whose tests end in each of the ways.
SUITE = """#!/bin/bash
name=${2#*=}
case ${name#Suite.} in
  "") printf '%s\\n' Suite. '  '{Passes,Fails,Hangs,Crashes,Vanishes,Skips,Simulates} ;;
  Passes) echo "[       OK ] $name (1 ms)" ;;
  Fails) printf 'a.cc:1: Failure\\none is not two\\n' && exit 1 ;;
  Hangs) sleep 600 & echo $! >pid.part && mv pid.part pid && wait ;;
  Crashes) kill -KILL $$ ;;
  Skips) printf 'a.cc:1: Skipped\\nthere is only one GPU\\n' ;;
  Simulates) printf 'a.cc:1: Skipped\\nonly the simulated driver fails on request\\n' ;;
esac
"""


@pytest.fixture(scope="module")
def assembled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    script = Path(__file__).with_name("assemble_pack.sh")
    subprocess.run([script, os.environ["TENSORD_TEST_BUILD"], folder], check=True)
    return folder


@pytest.fixture
def pack(assembled, tmp_path):
    """A copy of links, in which a test may replace files."""
    subprocess.run(["cp", "-al", assembled, tmp_path / "pack"], check=True)
    return tmp_path / "pack"


@pytest.fixture
def faulty(pack):
    (pack / "bin/cuda_tests").unlink()
    (pack / "bin/cuda_tests").write_text(SUITE)
    (pack / "bin/cuda_tests").chmod(0o755)
    return pack


def start(pack, words, python=(), **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    command = [sys.executable, *python, pack / "run", *words.split()]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    """The exit status and the summary, without its line about the machine."""
    output = process.communicate(timeout=120)[0]
    print(output)
    return process.returncode, output.partition("== Summary\n")[2].splitlines()[1:]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid_file):
    try:
        return Path(f"/proc/{int(pid_file.read_text())}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_simulated_pass_says_so_and_what_cupy_cannot_run_is_no_pass(pack):
    only = "OnReturn/vmm|numpy_says|cupy_views.*vmm"
    (pack / "python/cupy.py").touch()
    words = f"--simulated contract python cupy --only {only}"
    status, summary = finish(start(pack, words, PYTHONPATH=pack / "python"))
    assert [line for line in summary if not line.startswith(" ")] == [
        "start: passed on the simulated driver (1 passed)",
        "extension: passed on the simulated driver (1 passed)",
        "python: passed on the simulated driver (1 passed)",
        "cupy: NOT RUN (1 not run)",
        "contract: passed on the simulated driver (1 passed)",
        "Not chosen: torch, benchmark, libtorch",
        f"Only the tests that match {only!r} were chosen",
        "Result: INCOMPLETE on the simulated driver",
    ]
    assert summary[4].endswith("cannot run on the simulated driver")
    assert status == 77


def test_without_a_gpu_it_says_why_and_nothing_passes(pack):
    status, summary = finish(start(pack, "", CUDA_VISIBLE_DEVICES="-1"))
    assert (status, summary[0], summary[-1]) == (
        77,
        "start: NOT RUN (1 not run)",
        "Result: INCOMPLETE",
    )
    assert "there is no NVIDIA driver" in summary[1] or "no GPU is visible" in summary[1]
    assert sum(line.endswith("CUDA did not start") for line in summary) == 7
    assert "passed" not in "".join(summary)


def test_the_simulated_driver_cannot_pass_for_a_gpu(pack):
    status, summary = finish(start(pack, "start", LD_LIBRARY_PATH=pack / "simulated"))
    assert (status, summary[0]) == (77, "start: NOT RUN (1 not run)")


def test_a_missing_library_is_named(pack):
    (pack / "python/numpy").symlink_to(Path(np.__file__).parent)
    words = "--simulated torch cupy benchmark libtorch"
    status, summary = finish(start(pack, words, ["-S"], PYTHONPATH=pack / "python"))
    missing = [line.split()[-1] for line in summary if " has no " in line]
    assert (status, missing) == (77, ["cupy", "torch", "torch", "torch"])


def test_tests_that_go_wrong_stop_no_others(faulty):
    (faulty / "python/tensord/__init__.py").unlink()
    (faulty / "python/tensord/__init__.py").write_text("raise ImportError('it is broken')")
    status, summary = finish(start(faulty, "--simulated contract python --test-seconds 3"))
    assert summary[1:11] == [
        "extension: FAILED (1 failed)",
        "    FAILED: all of it: ImportError: it is broken",
        "python: NOT RUN (1 not run)",
        "    NOT RUN: all of it: there is no extension",
        "contract: FAILED (4 failed, 1 not run, 1 for the simulator only, 1 passed)",
        "    FAILED: Suite.Crashes: died of signal 9",
        "    FAILED: Suite.Vanishes: it ended without a result",
        "    FAILED: Suite.Fails: one is not two",
        "    FAILED: Suite.Hangs: timed out after 3 s",
        "    NOT RUN: Suite.Skips: there is only one GPU",
    ]
    assert (status, summary[-1]) == (1, "Result: FAILED on the simulated driver")
    eventually(lambda: has_ended(faulty / "pid"))


@pytest.mark.parametrize(
    ("only", "expected"),
    [("Passes|Simulates", 0), ("Passes|Skips", 77), ("Simulates", 77), ("Nothing", 77)],
)
def test_the_status_is_zero_only_if_the_chosen_tests_ran(faulty, only, expected):
    assert finish(start(faulty, f"--simulated contract --only {only}"))[0] == expected


def test_an_interruption_ends_the_tests_and_still_gives_the_summary(faulty):
    process = start(faulty, "--simulated contract --only Hangs")
    eventually((faulty / "pid").exists)
    process.send_signal(signal.SIGINT)
    status, summary = finish(process)
    assert (status, summary[2]) == (77, "    NOT RUN: Suite.Hangs: interrupted")
    eventually(lambda: has_ended(faulty / "pid"))


def test_no_test_starts_once_the_time_is_up(pack):
    status, summary = finish(start(pack, "--simulated contract --seconds 0"))
    assert (status, summary[2]) == (77, "contract: NOT RUN (1 not run)")
    assert "not started when the part's time ran out" in summary[3]

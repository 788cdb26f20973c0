#!/usr/bin/env python3
"""Checks tensord on this machine's GPU. Run it with the Python that has PyTorch and CuPy.

Each test is a process of its own with a time limit, so one that hangs or ruins its CUDA context
stops no other. The summary comes last. The exit status is 0 if every chosen test ran and passed,
1 if any failed, and 77 if none failed but some did not run.

parts:
  start      a daemon starts, sees a GPU, and an op runs on it; always included
  extension  the Python extension, compiled if need be; included with the next four
  python     the Python package by itself
  cupy       with CuPy
  torch      with PyTorch
  benchmark  benchmarks/cuda_peers.py; a missed target is shown, but is no failure
  libtorch   <tensord/torch.h>, compiled against this PyTorch
  contract   the C++ suite
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
INCOMPLETE = "INCOMPLETE"  # Of a part in which only some tests ran.
FOR_THE_SIMULATOR = "for the simulator only"  # Of a test that no GPU could run.
SKIP_STATUS = 77

# In order, each with its share of the time. What a part leaves over goes to those after it, so the
# longest is last.
SHARES = {
    "start": 3,
    "extension": 7,
    "python": 5,
    "cupy": 5,
    "torch": 10,
    "benchmark": 7,
    "libtorch": 7,
    "contract": 17,
}
NEED_THE_EXTENSION = {"python", "torch", "cupy", "benchmark"}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rsfE", "--tb=short", "-c", "tests/pytest.ini"]
WITHOUT_TORCH = "--ignore-glob=*/test_torch*.py"  # A PyTorch that is broken fails only its parts.
COMPILER = os.environ.get("CXX", "g++")
CORES = len(os.sched_getaffinity(0))

interrupted = False


class Outcome(NamedTuple):
    name: str
    verdict: str
    detail: str = ""  # Why it failed or did not run, or what it found.


class Stop(Exception):
    """Ends a test or a part early. Its arguments are the verdict and the reason."""


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], str]]]:
    """The process, and what it has printed. Leaving kills it and the rest of its process group."""
    with tempfile.NamedTemporaryFile() as log:  # A pipe would stay open in an orphan.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            yield process, lambda: Path(log.name).read_text(errors="replace")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
                process.wait(2)


def last_line(output: str) -> str:
    return (output.strip() or "it printed nothing").splitlines()[-1].strip()


def failure(command: list[str], reason: str, output: str) -> Stop:
    """Shows the end of the output at once, since the summary has only a line for it."""
    tail = "".join(f"    {line[:300]}\n" for line in output.splitlines()[-40:])
    print(f"{FAILED}: {' '.join(command)}\n{tail}", end="")
    return Stop(FAILED, reason)


class Part:
    """Runs one part's commands within its time, and collects their outcomes."""

    def __init__(self, name: str, seconds: float, options: argparse.Namespace) -> None:
        self.name = name
        self.outcomes: list[Outcome] = []
        self.options = options
        self.deadline = time.monotonic() + seconds

    def check_time(self, progress: str = "not started") -> None:
        if interrupted:
            raise Stop(NOT_RUN, "interrupted")
        if time.monotonic() >= self.deadline:
            raise Stop(NOT_RUN, f"{progress} when the part's time ran out; choose fewer parts")

    def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> str | None:
        """Returns what to report if the time for one test passes first."""
        seconds = seconds or self.options.test_seconds
        begin = time.monotonic()
        while not condition():
            waited = time.monotonic() - begin
            if waited >= seconds:
                return f"timed out after {seconds:g} s"
            self.check_time(f"running for {waited:.0f} s")
            time.sleep(0.01)
        return None

    def execute(
        self, command: list[str], also_good: int = 0, seconds: float | None = None
    ) -> tuple[int, str]:
        """The exit status, which is 0 or `also_good`, and the output. Otherwise it raises Stop."""
        self.check_time()
        with started(command) as (process, printed):
            gave_up = self.wait_until(lambda: process.poll() is not None, seconds)
            output = printed()
        if gave_up:
            raise failure(command, gave_up, output)
        if process.returncode < 0:
            raise failure(command, f"died of signal {-process.returncode}", output)
        if process.returncode not in (0, also_good):
            # The first complaint of pytest, GoogleTest or the compiler.
            found = re.search(r"^E +(.+)|: Failure\n(.+)|: (?:fatal )?error: (.+)", output, re.M)
            reason = "".join(found.groups("")) if found else last_line(output)
            raise failure(command, reason, output)
        return process.returncode, output

    def attempt(self, name: str, test: Callable[[], str | None]) -> None:
        try:
            self.outcomes.append(Outcome(name, PASSED, test() or ""))
        except Stop as stop:
            self.outcomes.append(Outcome(name, *stop.args))
        except Exception as error:  # Such as a program that is missing.
            self.outcomes.append(Outcome(name, FAILED, repr(error)))

    def attempt_each(self, names: list[str], test: Callable[[str], str | None], jobs: int) -> None:
        if not names:
            raise Stop(FAILED, "no test was found")
        chosen = [name for name in names if re.search(self.options.only, name)]
        if not chosen:
            raise Stop(NOT_RUN, f"no test matches {self.options.only!r}")
        with ThreadPoolExecutor(jobs) as pool:
            for name in chosen:
                pool.submit(self.attempt, name, lambda name=name: test(name))

    def verdict(self) -> str:
        verdicts = {outcome.verdict for outcome in self.outcomes}
        if FAILED in verdicts:
            return FAILED
        return NOT_RUN if PASSED not in verdicts else INCOMPLETE if NOT_RUN in verdicts else PASSED


def skipped(reason: str) -> Stop:
    is_for_simulator = reason.startswith("only the simulated driver")
    return Stop(FOR_THE_SIMULATOR if is_for_simulator else NOT_RUN, reason)


@contextlib.contextmanager
def serving(part: Part) -> Iterator[None]:
    """A daemon at $TENSORD_SOCKET."""
    command = ["bin/tensord", "--socket", os.environ["TENSORD_SOCKET"]]
    with started(command) as (daemon, printed):
        gave_up = part.wait_until(lambda: daemon.poll() is not None or "serves" in printed())
        if gave_up or daemon.poll() is not None:
            raise failure(command, gave_up or last_line(printed()), printed())
        try:
            yield
        finally:  # Even when the time is up, since its files would stay.
            with contextlib.suppress(subprocess.TimeoutExpired):
                purge = ["bin/tensorctl", "shutdown", "--purge"]
                subprocess.run(purge, capture_output=True, timeout=3, check=False)
                daemon.wait(2)


class Check:
    """The parts, each as a method, and what they learn for those that follow."""

    def __init__(self) -> None:
        self.gpus: list[str] = []
        self.obstacles: dict[str, str] = {}  # Why a later part cannot run, by its name.

    def start(self, part: Part) -> None:
        with serving(part):
            part.attempt("first op", lambda: self._first_op(part))

    def _first_op(self, part: Part) -> None:
        _, status = part.execute(["bin/tensorctl", "--json", "status"])
        self.gpus = [gpu["name"] for gpu in json.loads(status)["gpus"]]
        create = ["bin/tensorctl", "create", "x", "--shape", "2", "--device", "cuda", "--fill", "1"]
        reason = None
        if not self.gpus:  # Only asking for one tells why.
            reason = last_line(part.execute(create, also_good=1)[1]).split('"x": ')[-1]
        elif "Simulated GPU" in self.gpus and not part.options.simulated:
            reason = "the driver is the simulated one; take it off LD_LIBRARY_PATH"
        if reason:
            self.obstacles = dict.fromkeys(SHARES, "CUDA did not start")
            raise Stop(NOT_RUN, reason)
        part.execute(create)
        part.execute(["bin/tensorctl", "op", "x", "add_", "2"])
        values = part.execute(["bin/tensorctl", "cat", "x"])[1]
        if json.loads(values) != [3, 3]:
            raise Stop(FAILED, f"1 + 2 gave {values.strip()}")

    def contract(self, part: Part) -> None:
        def test(name: str) -> None:
            command = ["bin/cuda_tests", "--gtest_color=no", f"--gtest_filter={name}"]
            _, output = part.execute(command)
            if skip := re.search(r": Skipped\n(.*)", output):
                raise skipped(skip[1])
            if f"[       OK ] {name} " not in output:
                raise failure(command, "it ended without a result", output)

        _, listing = part.execute(["bin/cuda_tests", "--gtest_list_tests"])
        suites = re.findall(r"^(\S+\.)(?: .*)?\n((?:  .*\n)+)", listing, re.M)
        names = [suite + line.split()[0] for suite, lines in suites for line in lines.splitlines()]
        part.attempt_each(names, test, min(CORES, 6))

    def extension(self, part: Part) -> None:
        self.obstacles = dict.fromkeys(NEED_THE_EXTENSION, "there is no extension")
        if sys.version_info < (3, 10):  # noqa: UP036  (The parts before this one need only 3.8.)
            raise Stop(NOT_RUN, "the package needs Python 3.10 or later")
        if importlib.util.find_spec("numpy") is None:
            raise Stop(NOT_RUN, f"{sys.executable} has no NumPy")
        library = Path("python/tensord/_native" + sysconfig.get_config_var("EXT_SUFFIX"))
        if not library.exists():
            compile_extension(part, library)
        part.execute([sys.executable, "-c", "import tensord"])
        part.outcomes.append(Outcome("import", PASSED))
        self.obstacles = {}

    def python(self, part: Part) -> None:
        run_pytest(part, "-k", "not torch and not cupy", WITHOUT_TORCH)

    def torch(self, part: Part) -> None:
        require("torch")
        run_pytest(part, "-k", "torch and not on_cpu")

    def cupy(self, part: Part) -> None:
        require("cupy")
        run_pytest(part, "-k", "cupy", WITHOUT_TORCH)

    def benchmark(self, part: Part) -> None:
        def test(name: str) -> str:
            status, output = part.execute([*command, "--case", name], SKIP_STATUS)
            if status == SKIP_STATUS:
                raise skipped(last_line(output))
            return str(re.findall(r"^\|.*", output, re.M)[2])  # The row under the table's head.

        require("torch")
        command = [sys.executable, "benchmarks/cuda_peers.py"]
        names = re.findall(r"^\S+$", part.execute([*command, "--list"])[1], re.M)
        part.attempt_each(names, test, 1)

    def libtorch(self, part: Part) -> None:
        torch = require("torch")
        if part.options.simulated or not (torch / "lib/libtorch_cuda.so").exists():
            raise Stop(NOT_RUN, "it needs a real driver, and a PyTorch that is built for CUDA")
        if shutil.which(COMPILER) is None:
            raise Stop(NOT_RUN, f"compiling it needs {COMPILER}")
        program = "bin/libtorch_on_device"
        command = [COMPILER, "-std=c++20", "native/libtorch_on_device.cc", "-o", program]
        command += ["-Inative/include", f"-I{torch}/include"]
        command += [f"-I{torch}/include/torch/csrc/api/include", f"-L{torch}/lib"]
        command += ["-Wl,--no-as-needed", "-ltorch_cuda", "-ltorch_cpu", "-lc10"]
        command += [*client_library(), f"-Wl,-rpath,$ORIGIN/../lib:{torch}/lib"]
        part.execute(command, seconds=float("inf"))
        with serving(part):
            part.execute([program, "cuda:0"])
        part.outcomes.append(Outcome(program, PASSED))


def require(module: str) -> Path:
    """The folder of its first file."""
    if (found := importlib.util.find_spec(module)) is None:
        raise Stop(NOT_RUN, f"{sys.executable} has no {module}")
    return Path(str(found.origin)).parent


def client_library() -> list[str]:
    return [str(file) for file in Path("lib").glob("libtensord.so*")]


def compile_extension(part: Part, library: Path) -> None:
    """The pack has it only for the Python that it was made with."""
    headers = sysconfig.get_path("include")
    if shutil.which(COMPILER) is None or not Path(headers, "Python.h").exists():
        raise Stop(NOT_RUN, f"compiling it needs {COMPILER} and {headers}/Python.h")
    flags = [COMPILER, "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
    flags += ["-fno-strict-aliasing", "-Inative", "-Inative/include", f"-I{headers}"]

    def make(target: Path, command: list[str]) -> str:
        if not target.exists():  # A run that is cut off leaves whole files for the next.
            part.execute([*command, "-o", f"{target}.part"], seconds=float("inf"))
            os.rename(f"{target}.part", target)
        return str(target)

    def make_object(source: Path) -> str:
        return make(Path(f"{source}.{library.stem}.o"), [*flags, "-c", str(source)])

    sources = [Path("native/nanobind/nb_combined.cpp"), *Path("native/python/src").glob("*.cc")]
    with ThreadPoolExecutor(CORES) as pool:
        objects = list(pool.map(make_object, sources))
    link = [COMPILER, "-shared", "-Wl,--wrap=__gxx_personality_v0", "-Wl,-rpath,$ORIGIN/../../lib"]
    make(library, [*link, *objects, *client_library()])


def run_pytest(part: Part, *choice: str) -> None:
    def test(name: str) -> None:
        show_where_it_hangs = f"-ofaulthandler_timeout={part.options.test_seconds / 2}"
        _, output = part.execute([*PYTEST, show_where_it_hangs, f"tests/{name}"])
        if skip := re.search(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.M):
            raise skipped(skip[1])
        if not re.search(r"^1 passed\b", output, re.M):
            raise failure([*PYTEST, name], "it ended without a result", output)

    _, listing = part.execute([*PYTEST, "--collect-only", *choice, "tests"])
    part.attempt_each(re.findall(r"^\S+\.py::.*", listing, re.M), test, min(CORES, 8))


def describe_machine() -> str:
    driver = "no /proc/driver/nvidia"
    with contextlib.suppress(OSError):
        driver = " ".join(Path("/proc/driver/nvidia/version").read_text().split("\n")[0].split())
    versions = [f"Python {platform.python_version()}", os.confstr("CS_GNU_LIBC_VERSION")]
    return ", ".join([*versions, f"Linux {platform.release()}", driver])


def summarise(part: Part, suffix: str) -> Iterator[str]:
    verdict = part.verdict()
    counts = Counter(outcome.verdict for outcome in part.outcomes)
    tally = ", ".join(f"{count} {word.lower()}" for word, count in sorted(counts.items()))
    yield f"{part.name}: {verdict}{suffix * (verdict == PASSED)} ({tally})"
    groups: dict[tuple[str, str], list[str]] = {}
    for name, word, detail in sorted(part.outcomes):
        if word == PASSED and detail:
            yield f"    {detail}"
        elif word in (FAILED, NOT_RUN):
            groups.setdefault((word, detail[:300]), []).append(name)
    for (word, detail), names in sorted(groups.items()):
        more = f" and {len(names) - 2} more" * (len(names) > 2)
        yield f"    {word}: {', '.join(names[:2])}{more}: {detail}"


def run(options: argparse.Namespace) -> int:
    chosen = {"start", *(options.parts or SHARES)}
    chosen |= {"extension"} if chosen & NEED_THE_EXTENSION else set()
    waiting = [name for name in SHARES if name in chosen]
    end = time.monotonic() + options.seconds
    check, parts = Check(), []
    suffix = " on the simulated driver" * options.simulated
    while waiting:
        begin = time.monotonic()
        seconds = (end - begin) * SHARES[waiting[0]] / sum(SHARES[name] for name in waiting)
        parts.append(part := Part(waiting.pop(0), seconds, options))
        try:
            part.check_time()
            if part.name in check.obstacles:
                raise Stop(NOT_RUN, check.obstacles[part.name])
            print(f"== {part.name}, in at most {seconds:.0f} s")
            getattr(check, part.name)(part)
        except Stop as stop:
            part.outcomes.append(Outcome("all of it", *stop.args))
        except Exception as error:
            part.outcomes.append(Outcome("all of it", FAILED, repr(error)))
        print(f"{part.name}: {part.verdict()}{suffix} after {time.monotonic() - begin:.0f} s")

    print(f"\n== Summary\n{' and '.join(check.gpus) or 'No GPU'}; {describe_machine()}")
    for part in parts:
        print(*summarise(part, suffix), sep="\n")
    if left_out := [name for name in SHARES if name not in chosen]:
        print(f"Not chosen: {', '.join(left_out)}")
    if options.only:
        print(f"Only the tests that match {options.only!r} were chosen")
    verdicts = {part.verdict() for part in parts}
    verdict = FAILED if FAILED in verdicts else PASSED if verdicts == {PASSED} else INCOMPLETE
    print(f"Result: {verdict}{suffix}")
    return {PASSED: 0, FAILED: 1, INCOMPLETE: SKIP_STATUS}[verdict]


def interrupt(*_: object) -> None:
    global interrupted
    interrupted = True


def main() -> int:
    parser = argparse.ArgumentParser(
        "run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all of them")
    add("--only", default="", type=re.compile, metavar="REGEX", help="choose tests by name")
    add("--seconds", default=540, type=float, metavar="N", help="for the whole; default: 540")
    add("--test-seconds", default=60, type=float, metavar="N", help="for one test; default: 60")
    add("--simulated", action="store_true", help="use the simulated driver, to check the check")
    options = parser.parse_args()
    options.only = getattr(options.only, "pattern", options.only)
    if unknown := set(options.parts) - set(SHARES):
        parser.error(f"there is no part {min(unknown)!r}; there are {', '.join(SHARES)}")

    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(Path(__file__).resolve().parent)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    for name in [name for name in os.environ if name.startswith(("GTEST_", "PYTEST_", "TENSORD_"))]:
        del os.environ[name]
    paths = [os.path.abspath("python"), os.environ.get("PYTHONPATH")]
    os.environ.update(
        PYTHONPATH=":".join(filter(None, paths)),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PY_COLORS="0",
    )
    if options.simulated:
        os.environ["LD_LIBRARY_PATH"] = os.path.abspath("simulated")
    folder = tempfile.mkdtemp(dir="/tmp")  # A socket's path must be short.
    os.environ.update(TMPDIR=folder, TENSORD_SOCKET=f"{folder}/tensord.sock")
    try:
        return run(options)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())

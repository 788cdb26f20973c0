import inspect
import itertools
import multiprocessing
import subprocess
import sys
import textwrap
import time

DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    *("complex64", "complex128"),
]
# These are stored without arithmetic. PyTorch has the first four.
OPAQUE_DTYPES = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    *("float6_e2m3fn_packed", "float6_e3m2fn_packed"),
]
PATIENCE = 120  # Seconds. It only ends a test that has failed.
fork = multiprocessing.get_context("fork")


def eventually(condition):
    limit = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.005)


def interrupt_at(step, action):
    """Runs it with a Ctrl-C at that call or return in the package. Returns whether one came."""
    steps = itertools.count()

    def profile(frame, event, _argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("tensord.")
        may_be_closing = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and not may_be_closing and event != "c_call" and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def run_python(code):
    """Runs it in a new interpreter, which must exit cleanly and silently. Returns its output."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()


def finish(process):
    process.join(PATIENCE)
    assert process.exitcode == 0


class Holder:
    """A process that has entered `lock()`, and is killed on leaving the block."""

    def __init__(self, lock):
        held = fork.Semaphore(0)

        def hold():
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # Its thread pool hangs in a child, if the parent used it.
            with lock():
                held.release()
                time.sleep(PATIENCE)

        self.process = fork.Process(target=hold, daemon=True)
        self.process.start()
        assert held.acquire(timeout=PATIENCE)

    def __enter__(self):
        return self.process

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()


def tear(tensor):
    with Holder(tensor.write):
        pass

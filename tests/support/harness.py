import contextlib
import http.client
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from prometheus_client.parser import text_string_to_metric_families
from tensord_pb2_grpc import TensorServiceStub

SOURCE = Path(__file__).parents[2]
BUILD = Path(os.environ["TENSORD_TEST_BUILD"])
PROGRAMS = Path(os.environ.get("TENSORD_TEST_PROGRAMS", BUILD / "bin"))
TENSORD, TENSORCTL = PROGRAMS / "tensord", PROGRAMS / "tensorctl"
PATIENCE = 120  # Seconds. It only ends a test that has failed.
MIB = 2**20
TOKEN = [("authorization", "Bearer open-sesame")]
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def eventually(condition):
    limit = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < limit
        time.sleep(0.005)
    return result


def run(*command, status=0, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=5 * PATIENCE, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def tool(name):
    found = shutil.which(name, path=os.environ["TENSORD_TEST_TOOLS"] + ":" + os.environ["PATH"])
    return found or pytest.skip(f"needs {name}; see scripts/tools-env")


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen([str(word) for word in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def refused(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert text in caught.value.details()


def each_remaining(look, paths):
    """What `look` finds in each file. A living daemon may remove one after it has been listed."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found.append(look(path))
    return found


def open_files(pid):
    return each_remaining(os.readlink, Path(f"/proc/{pid}/fd").iterdir())


def state_folder(pid):
    """The folder in /dev/shm that a daemon has open. Its segments' names begin with it."""
    for file in open_files(pid):
        if found := re.match(r"(/dev/shm/tensord-\w+)/", file):
            return Path(found[1])
    raise AssertionError("the daemon has no folder in /dev/shm")


def wipe(state):
    """Removes a dead daemon's folder in /dev/shm, and its segments."""
    shutil.rmtree(state)
    for path in state.parent.glob(f"{state.name}[-.]*"):
        path.unlink()


def hooked(**settings):
    """A daemon's environment, with the settings of tests/support/crash_hook.cc in lower case."""
    variables = {f"TENSORD_TEST_{name.upper()}": str(value) for name, value in settings.items()}
    hook = str(BUILD / "lib/libcrash_hook.so")
    return variables | {"LD_PRELOAD": hook, "ASAN_OPTIONS": "verify_asan_link_order=0"}


def scalar(value):
    field = "int_value" if isinstance(value, int) else "double_value"
    return pb.Operand(scalar=pb.Scalar(**{field: value}))


def field(key, values, lengths=()):
    dtype = getattr(pb, "D_TYPE_" + values.dtype.name.upper())
    data = values.tobytes()
    return pb.FieldValues(key=key, dtype=dtype, shape=values.shape, data=data, lengths=lengths)


def joined(parts):
    """For each key, the array that its FieldValues make, and their lengths."""
    by_key = {}
    for part in parts:
        by_key.setdefault(part.key, []).append(part)
    return {
        key: (
            np.frombuffer(
                b"".join(part.data for part in own),
                pb.DType.Name(own[0].dtype).removeprefix("D_TYPE_").lower(),
            ).reshape(own[0].shape),
            [length for part in own for length in part.lengths],
        )
        for key, own in by_key.items()
    }


class Daemon:
    """One on a private socket, with a library client as `store` and a plain one as `rpc`."""

    def __init__(self, *flags, env=None, prefix=(), program=TENSORD):
        self.folder = Path(tempfile.mkdtemp(prefix="tensord-test-"))
        self.socket = self.folder / "tensord.sock"
        self.flags, self.env, self.prefix, self.program = flags, env or {}, prefix, program

    def start(self, *flags):
        command = [*self.prefix, self.program, "--socket", self.socket, *(flags or self.flags)]
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self.env)
        self.store = eventually(self._connect)
        self.rpc = TensorServiceStub(grpc.insecure_channel(f"unix:{self.socket}", DIRECT))

    def _connect(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(tensord.Unavailable):
            tensord.connect(self.socket, timeout=0)
            return tensord.connect(self.socket)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def lose_memory(self):
        """Kills it, and removes all that a reboot would."""
        state = self.state
        self.kill()
        wipe(state)

    def close(self):
        if self.process.poll() is not None:
            assert self.process.returncode in (0, -9), self.log
            self.start("--log-level", "error")
        self.store.shutdown(purge=True)
        assert self.process.wait(PATIENCE) == 0, self.log
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def state(self):
        """Its folder in /dev/shm. The daemon must be running."""
        return state_folder(self.process.pid)

    @property
    def address(self):
        return re.search(r"serves gRPC on (\S+),", self.log)[1]

    def metrics(self):
        connection = http.client.HTTPConnection(re.search(r"http://(\S+)/metrics", self.log)[1])
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {
            " ".join([s.name.removeprefix("tensord_"), *s.labels.values()]): s.value
            for f in families
            for s in f.samples
        }

    def ctl(self, *words, **options):
        return run(TENSORCTL, "--socket", self.socket, *words, **options)

    def read(self, name, dtype="float32", **fields):
        chunks = list(self.rpc.Read(pb.ReadRequest(name=name, **fields), timeout=PATIENCE))
        return np.frombuffer(b"".join(c.data for c in chunks), dtype).reshape(chunks[0].shape)

    def write(self, name, array, step=MIB + 1, **fields):
        data = array.tobytes()
        rest = (pb.WriteRequest(data=data[i : i + step]) for i in range(0, len(data), step))
        return self.rpc.Write(
            iter([pb.WriteRequest(name=name, **fields), *rest]), timeout=PATIENCE
        ).version

    def add(self, name, value=1, timeout=PATIENCE, **fields):
        request = pb.ApplyRequest(name=name, op=pb.OP_ADD, operands=[scalar(value)], **fields)
        return self.rpc.Apply(request, timeout=timeout).version

    def lock(self, **fields):
        """The stream, which must be kept, and its one response."""
        stream = self.rpc.Lock(pb.LockRequest(**fields))
        return stream, next(stream)

    def unlock(self, granted):
        return dict(self.rpc.Unlock(pb.UnlockRequest(lock_token=granted.lock_token)).versions)

    @contextlib.contextmanager
    def holder(self, lock):
        """A library client that is inside `with LOCK:`, and is killed on leaving the block."""
        code = f"import tensord\nstore = tensord.connect({str(self.socket)!r})\n"
        code += f"with {lock}:\n  print(flush=True)\n  input()"
        with running(
            sys.executable, "-c", code, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as p:
            assert p.stdout.readline() == "\n"
            yield p

    def tear(self, name):
        with self.holder(f"store.open({name!r}).write()"):
            pass


def keeps_readers_out(tensor):
    """A writer has it, or waits for it: new readers must let that one go first."""
    try:
        with tensor.read(timeout=0):
            return False
    except tensord.Timeout:
        return True

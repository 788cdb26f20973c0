"""What the checks share. They run as root in the guest that scripts/test-guest boots."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

PATIENCE = 180  # Seconds. Emulation is slow.


def attempt(command):
    return subprocess.run(
        command, shell=True, capture_output=True, text=True, input="", timeout=3 * PATIENCE
    )


def sh(command):
    """The output of a shell command, which must succeed."""
    result = attempt(command)
    assert result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
    return result.stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)


def show(unit, setting):
    return sh(f"systemctl show --value --property {setting} {unit}")


def status(tensorctl="tensorctl"):
    return json.loads(sh(f"{tensorctl} --json status"))


def create(name, value, tensorctl="tensorctl"):
    sh(f"{tensorctl} create {name} --shape 1 --dtype int64 --fill {value}")


def as_user(user):
    return f"setpriv --reuid {user} --regid {user} --init-groups --reset-env"


def write_safetensors(path, data=b"\1\2\3"):
    """One tensor of bytes, "w"."""
    entry = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + data)


def persist(name, data, tensorctl="tensorctl"):
    """Loads a bundle that persists, and returns its version. It may not be on disk yet."""
    write_safetensors("/srv/models/run.safetensors", data)
    command = f"{tensorctl} --json load {name} /srv/models/run.safetensors --persist"
    return json.loads(sh(command))["version"]


class Client:
    """A running client.cc."""

    def __init__(self, process):
        self.process = process

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"


@contextmanager
def client(version):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        f"/guest/client-{version}", stdin=pipe, stdout=pipe, text=True
    ) as process:
        try:
            yield Client(process)
        finally:
            process.kill()

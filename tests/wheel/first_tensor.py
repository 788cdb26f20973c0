"""Times `pip install` in an empty environment and a first shared array, for scripts/test-wheel."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv

OURS = """
import numpy, tensord
store = tensord.connect()
assert store.put("x", numpy.arange(4)).numpy()[3] == 3
store.shutdown(purge=True)
"""
PEER = """
import numpy
from multiprocessing.shared_memory import SharedMemory
block = SharedMemory(create=True, size=32)
numpy.ndarray(4, int, block.buf)[:] = numpy.arange(4)
block.unlink()
"""


def seconds_from_pip(package, program):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = f"{folder}/bin/python"
        # Not the default socket, whose daemon may be running already, and be in use.
        environment = os.environ | {"TENSORD_SOCKET": f"{folder}/tensord.sock"}
        start = time.perf_counter()
        pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([python, *pip, package], check=True)
        if program is OURS:
            daemon = [f"{folder}/bin/tensord", "--detach"]
            subprocess.run(daemon, env=environment, check=True, stdout=subprocess.DEVNULL)
        subprocess.run([python, "-c", program], env=environment, check=True)
        return time.perf_counter() - start


rounds = [(seconds_from_pip(sys.argv[1], OURS), seconds_from_pip("numpy", PEER)) for _ in range(3)]
ours, peer = map(statistics.median, zip(*rounds, strict=True))
print(f"tensord: {ours:.1f} s. NumPy and shared_memory: {peer:.1f} s. Ratio: {ours / peer:.2f}.")

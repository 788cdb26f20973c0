"""examples/python/web_server.py under real servers, while versions come and workers die."""

import contextlib
import http.client
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import PATIENCE, eventually

EXAMPLES = Path(__file__).parents[2] / "examples/python"
WORKERS = 4

# On a loaded machine, the servers must not take a slow worker or client for a dead one.
UVICORN = f"uvicorn --fd {{fd}} --timeout-keep-alive {PATIENCE}"
# If a worker is killed during a health check, uvicorn reaps it only once that has timed out.
UVICORN += f" --timeout-worker-healthcheck {PATIENCE // 4}"
GUNICORN = f"gunicorn --bind fd://{{fd}} --keep-alive {PATIENCE} --timeout {PATIENCE}"
GUNICORN += " --no-control-socket --worker-class asgi --preload"

IN_PLACE = """
    import web_server
    from web_server import app

    model = web_server.live.get().model

    def swap(bundle):
        bundle.load_into(model)
        return bundle.version, model

    web_server.live = web_server.store.latest(web_server.NAME, swap)
    web_server.live.get()
"""


class Traffic:
    """A publisher, and clients that ask without pause and check each answer."""

    def __init__(self, store, path):
        self.store, self.path = store, path
        self.seeds = itertools.count()
        self.outputs = []  # Of each model, from before it is published.
        self.expected = {}  # By version.
        self.answers = []
        self.latest_of = {}  # The version of each worker's last answer.
        self.killed, self.reaped = [], []
        self.done = threading.Event()

    def publish(self):
        torch.manual_seed(next(self.seeds))
        layers = ((torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)) for _ in range(8))
        model = torch.nn.Sequential(*itertools.chain(*layers))
        self.outputs.append(model(torch.full((64,), 0.5)).tolist())
        version = self.store.publish("network", model)
        self.expected[version] = self.outputs[-1]
        return version

    def kill(self, worker):
        self.killed.append(worker)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{worker}"))
        self.reaped.append(worker)

    def workers_at(self, version):
        latest_of = self.latest_of.copy()
        return [pid for pid, at in latest_of.items() if at == version and pid not in self.killed]

    def mixed(self):
        return [answer for answer in self.answers.copy() if answer["y"] not in self.outputs]

    def ask_until_done(self):
        while not self.done.is_set():
            worker, reaped = None, len(self.reaped)
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(PATIENCE)
                connection.sock.connect(self.path)
                connection.auto_open = False
                try:
                    for _ in range(5):
                        worker = self.ask(connection)
                except (ConnectionError, http.client.IncompleteRead):
                    # Until it has answered, nothing says which worker has the connection.
                    assert worker in self.killed if worker else len(self.killed) > reaped

    def ask(self, connection):
        connection.request("GET", "/predict?x=0.5")
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
        answer = json.loads(body)
        self.answers.append(answer)
        self.latest_of[answer["worker"]] = answer["version"]
        return answer["worker"]


@contextlib.contextmanager
def serving(store, folder, command, app, workers):
    """Yields the traffic, and a wait for a condition that ends early if anything fails."""
    traffic = Traffic(store, str(folder / "http"))
    traffic.publish()
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), str(folder), *sys.path]),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    with socket.create_server(traffic.path, family=socket.AF_UNIX) as listener:
        words = [sys.executable, "-m", *command.format(fd=listener.fileno()).split(), app]
        words += ["--workers", str(workers), "--log-level", "warning"]
        server = subprocess.Popen(words, env=env, pass_fds=[listener.fileno()])

    def wait_for(condition):
        eventually(lambda: condition() or any(client.done() for client in clients))
        for client in clients:
            assert not client.done(), client.result()

    with server, ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(traffic.ask_until_done) for _ in range(6)]
        try:
            yield traffic, wait_for
            traffic.done.set()
            for client in clients:
                client.result()
        finally:
            traffic.done.set()
            server.terminate()


@pytest.mark.parametrize("command", [UVICORN, GUNICORN], ids=["spawned", "preloaded"])
def test_no_request_fails_or_mixes_versions(store, tmp_path, command):
    with serving(store, tmp_path, command, "web_server:app", WORKERS) as (traffic, wait_for):

        def swap_everywhere():
            version = traffic.publish()
            wait_for(lambda: len(traffic.workers_at(version)) == WORKERS)
            return traffic.workers_at(version)

        workers = swap_everywhere()
        for _ in range(30):
            version = traffic.publish()
            wait_for(lambda version=version: traffic.workers_at(version))
        traffic.publish()
        traffic.kill(workers[0])
        traffic.publish()
        traffic.kill(workers[1])
        assert len(set(swap_everywhere()) - set(workers)) == 2
        # Nor does a preloading master, which takes no requests, keep an old version.
        wait_for(lambda: {holder.state for holder in store.holders()} == {"named"})
    assert all(answer["y"] == traffic.expected[answer["version"]] for answer in traffic.answers)


def test_a_swap_in_place_is_caught_mixing_versions(store, tmp_path):
    (tmp_path / "in_place.py").write_text(textwrap.dedent(IN_PLACE))
    with serving(store, tmp_path, UVICORN, "in_place:app", 1) as (traffic, wait_for):

        def swap_and_look():
            version = traffic.publish()
            wait_for(lambda: traffic.workers_at(version))
            return traffic.mixed()

        eventually(swap_and_look)
        print(f"{len(traffic.mixed())} mixed answers after {len(traffic.outputs)} versions")


def test_the_example_publishes(store, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["web_server.py", "7"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLES / "web_server.py"), run_name="__main__")
    assert capsys.readouterr().out == f"published version {store.bundle('network').version}\n"

"""An upgrade from the release, whose processes run on beside today's. See scripts/test-upgrade."""

import contextlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import contents
import pytest
from harness import BUILD, PATIENCE, TENSORD, Daemon, running
from test_stored import ARCHIVE, SHM, instance_name

RELEASE = Path(os.environ["TENSORD_TEST_RELEASE"])

# Runs each line, and answers with its `result` or with the name of its error.
PEER = """
import contextlib, pathlib, pickle, sys, time
from multiprocessing.reduction import ForkingPickler
import contents, tensord
assert tensord.__file__.startswith(sys.argv[2]), tensord.__file__
store = tensord.connect(sys.argv[1])
held = contextlib.ExitStack()
for line in sys.stdin:
    result = None
    try:
        exec(eval(line))
    except tensord.Error as error:
        result = type(error).__name__
    print(repr(result), flush=True)
"""


class Peer:
    """A Python process that uses one build's package."""

    def __init__(self, process):
        self.process = process

    def begin(self, code):
        print(repr(code), file=self.process.stdin, flush=True)

    def finish(self):
        return eval(self.process.stdout.readline())

    def run(self, code):
        self.begin(code)
        return self.finish()

    def do(self, code):
        assert self.run(code) is None

    def get(self, expression):
        return self.run(f"result = {expression}")

    def can(self, lock):
        outcome = self.run(f"with {lock}(timeout=0.1): result = 'entered'")
        assert outcome in ("entered", "Timeout")
        return outcome == "entered"

    def kill(self):
        self.process.kill()
        self.process.wait()


class Machine:
    """The release's daemon until upgrade(), and today's afterwards."""

    def __init__(self, stack):
        self.stack = stack
        self.daemon = Daemon("--memory-limit", "1GiB", program=RELEASE / "bin/tensord")
        self.daemon.start()
        stack.callback(self.daemon.close)

    def peer(self, build):
        path = f"{build}/python:{Path(__file__).parent}"
        command = sys.executable, "-c", PEER, self.daemon.socket, build / "python"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = os.environ | {"PYTHONPATH": path}
        peer = Peer(self.stack.enter_context(running(*command, env=env, **pipes)))
        peer.do("pass")  # It has connected, so the daemon may stop.
        return peer

    def stop(self):
        self.daemon.process.terminate()
        assert self.daemon.process.wait(PATIENCE) == 0

    def upgrade(self):
        if self.daemon.process.poll() is None:
            self.stop()
        self.daemon.program = TENSORD
        self.daemon.start()


@pytest.fixture
def machine():
    with contextlib.ExitStack() as stack:
        yield Machine(stack)


def fill(machine, folder):
    """Restarts the daemon halfway, so that the catalog has names in its file and in its log."""
    old = machine.peer(RELEASE)
    old.do("contents.write_tensors(store)")
    machine.stop()
    machine.daemon.start()
    old.do(f"contents.write_the_rest(store, pathlib.Path({str(folder)!r}))")
    old.kill()


@pytest.mark.skipif("TENSORD_TEST_RECORD" not in os.environ, reason="only with --record")
def test_record(machine, tmp_path):
    fill(machine, tmp_path)
    machine.daemon.kill()
    name = instance_name(machine.daemon.socket)
    with tarfile.open(ARCHIVE, "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for path in sorted([*SHM.glob(f"{name}-*"), *SHM.glob(f"{name}/*")]):
            archive.add(path, "instance" + str(path).removeprefix(str(SHM / name)))
        for path in sorted(tmp_path.iterdir()):
            archive.add(path, f"files/{path.name}")


@pytest.mark.parametrize("killed", [False, True])
def test_everything_opens_whole(machine, tmp_path, killed):
    fill(machine, tmp_path)
    if killed:
        machine.daemon.kill()
    machine.upgrade()
    contents.check_store(machine.daemon.store, tmp_path)
    contents.check_files(machine.daemon.store, tmp_path)


@pytest.mark.parametrize("receiver", [RELEASE, BUILD], ids=["release", "today"])
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_reference_in_flight_keeps_its_tensor(machine, receiver, size):
    sender = machine.peer(RELEASE)
    pickled = sender.get(f"bytes(ForkingPickler.dumps(store.create(None, {size}, fill=7)))")
    sender.kill()
    machine.upgrade()
    assert machine.peer(receiver).get(f"pickle.loads({pickled}).tolist()") == [7] * size


CREATE = """
store.create("small", 2, "int64")
store.create("large", 100_000, "int64")
store.publish("bundle", {key: [0, 0] for key in "abc"})
store.channel("channel", 1, "int64", slots=4)
"""
OPEN = """
small, large = store.open("small"), store.open("large")
bundle = store.bundle("bundle", readonly=False)
member, channel = bundle["b"], store.channel("channel")
"""
# What one process locks, and what the other asks for.
CONFLICTS = [("small", "small"), ("large", "large"), ("bundle", "member"), ("member", "bundle")]


def attached(machine, build):
    peer = machine.peer(build)
    peer.do(OPEN)
    return peer


@pytest.fixture
def old(machine):
    machine.peer(RELEASE).do(CREATE)
    return attached(machine, RELEASE)


@pytest.fixture(params=["the release first", "today first"])
def pair(request, machine, old):
    machine.upgrade()
    new = attached(machine, BUILD)
    return (old, new) if request.param == "the release first" else (new, old)


def assert_excludes(holder, mode, other, wanted):
    assert other.can(f"{wanted}.read") == (mode == "read")
    assert not other.can(f"{wanted}.write")
    other.begin(f"with {wanted}.write(timeout={PATIENCE}): pass")
    holder.do("held.close()")
    assert other.finish() is None


@pytest.mark.parametrize("mode", ["read", "write"])
@pytest.mark.parametrize(("taken", "wanted"), CONFLICTS)
def test_a_lock_is_kept_through_the_upgrade(machine, old, mode, taken, wanted):
    old.do(f"held.enter_context({taken}.{mode}())")
    machine.upgrade()
    assert_excludes(old, mode, attached(machine, BUILD), wanted)


@pytest.mark.parametrize("mode", ["read", "write"])
def test_each_excludes_the_other(pair, mode):
    holder, other = pair
    for taken, wanted in CONFLICTS:
        holder.do(f"held.enter_context({taken}.{mode}())")
        assert_excludes(holder, mode, other, wanted)


# Yielding between the steps lets the other process in, unless the lock keeps it out.
COUNT = """
values, seen = small.numpy(), []
for _ in range({rounds}):
    with small.write(timeout={patience}):
        count = int(values[0])
        values[0] = count + 1
        time.sleep(0)
        values[1] = count + 1
    seen.append(count)
    with small.read(timeout={patience}):
        count = int(values[1])
        time.sleep(0)
        assert values.tolist() == [count, count]
result = seen
"""


def test_a_contended_counter_loses_nothing(machine, old):
    rounds = 5000
    peers = [old, attached(machine, RELEASE)]
    machine.upgrade()
    peers += [attached(machine, BUILD), attached(machine, BUILD)]
    for peer in peers:
        peer.begin(COUNT.format(rounds=rounds, patience=PATIENCE))
    seen = [peer.finish() for peer in peers]
    assert sorted(count for counts in seen for count in counts) == list(range(4 * rounds))
    assert machine.daemon.store.open("small").version == 4 * rounds
    by_release = {*seen[0], *seen[1]}
    assert any(count - 1 in by_release and count + 1 in by_release for count in seen[2] + seen[3])


@pytest.mark.parametrize("mode", ["read", "write"])
def test_each_recovers_the_others_dead_holder(pair, mode):
    holder, other = pair
    for name in ("small", "large", "bundle"):
        holder.do(f"held.enter_context({name}.{mode}())")
    assert not other.can("small.write")
    holder.kill()
    for name in ("small", "large", "member"):
        outcome = other.run(f"with {name}.write(timeout={PATIENCE}): pass")
        assert outcome == ("Torn" if mode == "write" else None)
        assert other.get(f"{name}.fill_(1).add_(1).tolist()[0]") == 2


def test_each_wakes_the_other_with_a_version(pair):
    writer, waiter = pair
    waiter.begin(f"result = small.wait(newer_than=0, timeout={PATIENCE})")
    writer.do("small.add_(1)")
    assert waiter.finish() == 1


def test_they_share_a_channel(pair):
    sender, receiver = pair
    receiver.begin("result = [item.tolist()[0] for item in channel]")
    sender.do("for i in range(1000):\n  with channel.send() as slot: slot.fill_(i)")
    sender.do("channel.close_send()")
    assert receiver.finish() == list(range(1000))


def test_each_gets_the_message_that_the_other_died_with(pair):
    victim, heir = pair
    heir.do("with channel.send() as slot: slot.fill_(5)")
    victim.do("held.enter_context(channel.receive()); held.enter_context(channel.send())")
    assert heir.run("with channel.receive(timeout=0.3): pass") == "Timeout"
    victim.kill()
    code = f"with channel.receive({PATIENCE}) as item: result = item.tolist(), item.redelivered"
    assert heir.run(code) == ([5], True)
    heir.do(f"for _ in range(4):\n  with channel.send({PATIENCE}) as slot: slot.fill_(0)")


def test_neither_side_of_the_release_takes_an_atomic_tensor_for_an_ordinary_one(machine):
    old, new = machine.peer(RELEASE), machine.peer(BUILD)
    for make in ("create('t', 4, atomic=True)", "put('t', [1], atomic=True)"):
        assert new.run(f"store.{make}") == "Unsupported"
    assert new.get("store.list()") == old.get("store.list()") == []
    machine.upgrade()
    new.do("store.create('t', 4, atomic=True)")
    assert old.run("store.open('t')") == "Unsupported"
    assert old.get("[entry.name for entry in store.list()]") == ["t"]


def test_neither_side_of_the_release_takes_a_sealed_bundle_for_an_ordinary_one(machine):
    old, new = machine.peer(RELEASE), machine.peer(BUILD)
    assert new.run("store.publish('run', {}, keep=2)") == "Unsupported"
    assert new.run("store.versions('run')") == "Unsupported"
    machine.upgrade()
    new.do("store.publish('run', {'step': 2}, keep=2)")
    assert new.get("len(store.versions('run'))") == 2
    assert old.run("store.bundle('run', readonly=False)") == "Unsupported"


def test_neither_side_of_the_release_takes_a_table_for_anything_else(machine):
    old, new = machine.peer(RELEASE), machine.peer(BUILD)
    assert new.run("store.table('t', {'text': str})") == "Unsupported"
    machine.upgrade()
    new.do("store.table('t', {'text': str}).append({'text': ['a']})")
    for call in ("open", "bundle", "channel"):
        assert old.run(f"store.{call}('t')") == "Unsupported"
    assert old.get("[entry.name for entry in store.list()]") == ["t"]


def test_neither_side_of_the_release_takes_a_broadcast_for_a_queue(machine):
    old, new = machine.peer(RELEASE), machine.peer(BUILD)
    assert new.run("store.channel('early', 2, broadcast=True)") == "Unsupported"
    machine.upgrade()
    new.do("store.channel('b', 2, broadcast=True)")
    assert old.run("store.channel('b')") == old.run("store.channel('b', 2)") == "Unsupported"

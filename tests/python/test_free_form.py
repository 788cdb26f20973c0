"""A free-form message gives back what a bundle would."""

import os
import random
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import tensord
import torch
import xxhash
from support import finish, fork, interrupt_at
from trees import SCALARS, WORDS, assert_same, random_array, random_tree


@pytest.fixture
def jobs(scratch):
    return scratch.channel(None, capacity="4MiB", slots=2)


def through_a_bundle(store, state):
    store.publish("reference", state)
    return store.bundle("reference").state()


def random_flat_dict(rng):
    """Of few keys, so that the same form comes again with other values."""
    keys = rng.sample([*WORDS[:3], "a.b", "tensord.x"], rng.randrange(3))
    return {key: random_array(rng) if rng.random() < 0.5 else rng.choice(SCALARS) for key in keys}


@pytest.mark.parametrize(("make", "count"), [(random_tree, 200), (random_flat_dict, 1500)])
def test_it_is_what_publish_gives_back(scratch, jobs, make, count):
    for seed in range(count):
        state = make(random.Random(seed))
        try:
            expected = through_a_bundle(scratch, state)
        except tensord.Error as error:
            with pytest.raises(type(error)):
                jobs.put(state)
            continue
        for _ in range(2):  # The second may take the shortcut.
            jobs.put(state)
        assert_same(jobs.get(), expected)
        with jobs.receive() as item:
            assert_same(item.state(), expected)


def test_the_shortcut_is_not_misled_by_a_value_of_the_same_type(jobs):
    leaf = torch.ones(2, requires_grad=True)
    for values in [
        ["a", "\udce9", "é" * 100_000, ""],
        [1, 10**700, -(2**64)],
        [0.5, float("nan"), -0.0],
        [np.ones(2), np.ones((0, 3)), np.ones((2, 3)).T, np.ones(2, ">f8"), np.array(1.0)],
        [torch.ones(2), leaf, torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.bfloat16)],
    ]:
        for value in values * 2:
            jobs.put({"x": value})
            assert_same(jobs.get(), {"x": value})


def test_the_shortcut_is_not_misled_by_the_key_of_the_note(jobs):
    for value in ("first", "second"):
        jobs.put({"tensord.state": value})
        assert jobs.get() == {"tensord.state": value}


def test_a_module_and_a_bundle_are_states_too(scratch, jobs):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    module[1].weight = module[0].weight
    jobs.put(module)
    got = jobs.get()
    assert_same(got, through_a_bundle(scratch, module))
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    jobs.put(scratch.bundle("reference"))
    assert_same(jobs.get(), got)


@pytest.mark.parametrize("size", [10, 100_000])
def test_views_and_copies_keep_their_values_and_changes_stay_private(jobs, size):
    kept = []
    for i in range(6):
        jobs.put({"a": np.full(size, i), "t": torch.full((size,), i)})
        with jobs.receive() as item:
            item.state()["a"][:] = -1
            item.state()["t"].fill_(-1)
            item.requeue()
        if i % 2:
            kept.append(jobs.get())
        else:
            with jobs.receive() as item:
                assert (item.deliveries, item["a"][0].item()) == (2, i)
                kept.append(item.state())
    assert [(set(s["a"]), s["t"].unique().tolist()) for s in kept] == [({i}, [i]) for i in range(6)]


def test_what_cannot_be_sent_is_refused_by_its_key_or_size_and_takes_no_slot(scratch):
    jobs = scratch.channel(None, capacity="1KiB", slots=1, overflow="drop_oldest")
    jobs.put({"fits": np.zeros(1024, "uint8")})
    with pytest.raises(tensord.InvalidArgument, match=r"1025 bytes .* capacity .* is 1024"):
        jobs.put({"a": np.zeros(1025, "uint8")})
    with pytest.raises(tensord.InvalidArgument, match="2000 bytes"):
        jobs.put({"a": "é" * 1000})
    with pytest.raises(tensord.InvalidArgument, match="capacity"):
        jobs.put({"huge": np.broadcast_to(np.zeros(1), 10**12)})
    with pytest.raises(tensord.Unsupported, match=r"put: .* at 'b\.lock'"):
        jobs.put({"b": {"lock": threading.Lock()}})
    with pytest.raises(TypeError, match="put: expected a dict"):
        jobs.put(np.ones(2))
    assert (jobs.status().sent, jobs.dropped, list(jobs.get())) == (1, 0, ["fits"])
    jobs.put({"a": 1, "lock": threading.Lock()}, skip="lock")
    assert jobs.get() == {"a": 1}


def test_the_wrong_kind_of_call_names_the_right_one_and_consumes_nothing(scratch, jobs):
    fixed = scratch.channel(None, 2)
    fixed.send().commit()
    with pytest.raises(tensord.InvalidArgument, match="use receive"):
        fixed.get()
    assert fixed.status().pending == 1
    jobs.put({})
    with jobs.receive() as item, pytest.raises(tensord.InvalidArgument, match="state"):
        item.numpy()
    with pytest.raises(tensord.InvalidArgument, match="either"):
        scratch.channel(None, 2, capacity=5)
    for capacity in (0, -1, "many", 1.5, True, 2**70):
        with pytest.raises(tensord.Error):
            scratch.channel(None, capacity=capacity)


def file_with(marker):
    """The mapped segment that has those bytes, and where."""
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in (Path(each) for each in paths if each.startswith("/dev/shm/tensord")):
        if path.exists() and path.stat().st_size < 1 << 20 and marker in path.read_bytes():
            return path, path.read_bytes().index(marker)
    raise AssertionError("it is nowhere")


def test_the_format_is_pinned_and_a_damaged_header_fails_its_message_alone(store):
    jobs = store.channel("jobs", capacity=100, slots=2)
    state = {"marker-key": np.arange(3, dtype="uint8")}
    jobs.put(state)
    path, at = file_with(b"marker-key")
    start = at // 64 * 64
    data = path.read_bytes()[start:]
    size, checksum = struct.unpack_from("<QQ", data)
    assert checksum == xxhash.xxh3_64_intdigest(data[16 : 16 + size])
    assert data[-(-(16 + size) // 64) * 64 :][:3] == b"\0\1\2"
    for offset in range(16 + size):
        with path.open("r+b") as file:
            file.seek(start + offset)
            file.write(bytes([data[offset] ^ 0x41]))
        jobs.put({"next": offset})
        with pytest.raises(tensord.InvalidArgument, match='from the channel "jobs" is damaged'):
            jobs.get()
        assert jobs.get() == {"next": offset}
        jobs.put(state)


def test_a_poison_message_can_be_skipped_by_its_deliveries(jobs):
    def crash():
        item = jobs.receive()
        os._exit(0 if item.state() == {"poison": True} else 1)

    jobs.put({"poison": True})
    for _ in range(3):
        (worker := fork.Process(target=crash)).start()
        finish(worker)
    with jobs.receive() as item:
        assert (item.deliveries, item.redelivered) == (4, True)


def test_ctrl_c_while_get_builds_the_state_leaves_the_message(jobs):
    jobs.put({"a": [1, "b"]})
    jobs.get()
    lost = 0
    for step in range(1000):
        jobs.put({"a": [step, "b"]})
        if not interrupt_at(step, jobs.get):
            break
        if jobs.status().pending:
            assert jobs.get() == {"a": [step, "b"]}
        else:
            lost += 1
    assert step > 20
    assert lost <= 2  # As it returns, which no library can tell from after it has returned.

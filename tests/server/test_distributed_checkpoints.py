"""tensord.checkpoint, beside PyTorch's FileSystemWriter and FileSystemReader.

Ranks are processes with Gloo on loopback. They come from a fork server, which imports PyTorch once.
"""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensord
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import MIB, PATIENCE, eventually
from tensord.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["pytest", "harness", "tensord.checkpoint", "torch.distributed.fsdp", "torch._dynamo"]
)


@pytest.fixture
def store(daemon):
    return daemon.store


def rank_main(rank, count, folder, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=count)
    work(rank, *arguments)
    dist.destroy_process_group()


def on_ranks(count, work, *arguments, killed=None):
    """Runs `work(rank, *arguments)` on each, and all must succeed but the one that is `killed`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        ranks = [
            processes.Process(target=rank_main, args=(rank, count, folder, work, arguments))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
            cleanup.callback(process.kill)
        for process in ranks:
            process.join(PATIENCE)
        expected = [-signal.SIGKILL if rank == killed else 0 for rank in range(count)]
        assert [process.exitcode for process in ranks] == expected


@contextlib.contextmanager
def fails(error, text):
    """PyTorch wraps what each rank raises. The lowest rank's error is the one that counts."""
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    failure, _ = caught.value.failures[min(caught.value.failures)]
    assert isinstance(failure, error), failure
    assert text in str(failure)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same([*ours.values()], [*theirs.values()])
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, DTensor):
        assert_same(ours.to_local(), theirs.to_local())
    elif isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours == theirs


def step(number, size=MIB // 2):
    """A state of 8 MiB that says its number everywhere. With two ranks, each writes one tensor."""
    return {"a": torch.full([size], number), "b": torch.full([size], number), "number": number}


def save(store, number, planner=None, **options):
    writer = StorageWriter("run", store, **options)
    dcp.save(step(number), storage_writer=writer, planner=planner)


def load(store, reader=None):
    """The number of the step that is loaded, which must be whole."""
    state = step(-1)
    dcp.load(state, storage_reader=reader or StorageReader("run", store))
    assert all((state[key] == state["number"]).all() for key in "ab")
    return state["number"]


def assert_nothing_is_held(store):
    eventually(lambda: store.status().unnamed_bytes == 0)


def varied(seed):
    torch.manual_seed(seed)
    tied = torch.randn(4, 6)
    dtypes = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool
    return {
        "dtypes": {str(dtype): (torch.randn(5, 3) * 9).to(dtype) for dtype in dtypes},
        "views": [tied, tied.T, tied[1:, ::2], torch.randn(3, dtype=torch.complex64).conj()],
        "parameter": torch.nn.Parameter(torch.randn(2, 3, 4, 5)),
        "scalar": torch.randn(()),
        "empty": torch.zeros(0, 3),
        "state": {
            0: {"step": torch.tensor(seed)},
            "groups": [{"lr": seed / 3, "betas": (seed, 2)}],
        },
        "values": {
            "none": None,
            "text": f"ü{seed}",
            "array": np.arange(seed),
            "bytes": b"\0" * seed,
        },
    }


def test_one_process_gets_what_files_give(store, tmp_path):
    dcp.save(varied(1), storage_writer=StorageWriter("run", store))
    dcp.save(varied(1), checkpoint_id=tmp_path)
    readers = StorageReader("run", store), dcp.FileSystemReader(tmp_path)
    ours, theirs = (reader.read_metadata() for reader in readers)
    assert_same(ours.state_dict_metadata, theirs.state_dict_metadata)
    assert_same(ours.planner_data, theirs.planner_data)

    def loaded(reader):
        state = varied(2)
        state["views"] = [view.clone() for view in state["views"]]
        state["scalar"] = state["scalar"].double()
        dcp.load(state, storage_reader=reader)
        return state

    assert_same(*map(loaded, readers))
    assert_same(loaded(readers[0])["values"], varied(1)["values"])


def sharded(seed, placements):
    """Uneven shards, and with more ranks than rows empty ones."""
    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    wholes = torch.randn(7, 5), torch.randn(1, 2).bfloat16(), torch.randint(99, (4, 3, 2))
    return {
        f"{i}.{j}": distribute_tensor(whole, mesh, [placement], src_data_rank=None)
        for i, whole in enumerate(wholes)
        for j, placement in enumerate(placements)
    }


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Linear(7, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=seed / 10)
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


def load_and_save_shards(rank, store, folder, last, next):
    placements = [Shard(0), Shard(1), Replicate()]

    def state(seed, shift):
        model, optimizer = get_state_dict(*trained(seed))
        shards = sharded(seed, placements[shift:] + placements[:shift])
        return {"model": model, "optimizer": optimizer, "shards": shards, "own": {rank: rank}}

    if last:
        ours, theirs = state(9, 1), state(8, 1)
        del ours["own"], theirs["own"]
        dcp.load(ours, storage_reader=StorageReader("run", store))
        dcp.load(theirs, checkpoint_id=folder / str(last))
        assert_same(ours, theirs)
        assert_same(ours["shards"], state(last, 1)["shards"])
        model, optimizer = trained(7)
        set_state_dict(
            model, optimizer, model_state_dict=ours["model"], optim_state_dict=ours["optimizer"]
        )
        assert optimizer.param_groups[0]["lr"] == last / 10
    dcp.save(state(next, 0), storage_writer=StorageWriter("run", store))
    dcp.save(state(next, 0), checkpoint_id=folder / str(next))


def test_any_number_of_ranks_loads_any_sharding(store, tmp_path):
    for last, count in enumerate([2, 3, 1]):
        on_ranks(count, load_and_save_shards, store, tmp_path, last, last + 1)
    torch.manual_seed(3)
    assert_same(store.bundle("run")["shards.0.1"].torch(), torch.randn(7, 5))
    assert_nothing_is_held(store)


def test_a_step_is_a_version_of_a_bundle(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORD_SOCKET", str(daemon.socket))
    store, writer, reader = daemon.store, StorageWriter("run", keep=3), StorageReader("run")
    for number in range(5):
        dcp.save(step(number), storage_writer=writer)
        assert load(store, reader) == number
    assert [store.bundle("run", version=v)["a"][0].item() for v in store.versions("run")] == [
        2,
        3,
        4,
    ]
    store.rollback("run")
    assert load(store, reader) == 3
    store.save("run", tmp_path / "run.safetensors")
    store.delete("run")
    eventually(lambda: store.status().used_bytes == 0)  # The writer and the reader hold nothing.
    store.load("run", tmp_path / "run.safetensors")
    assert load(store, reader) == 3
    save(store, 5, keep=2)
    save(store, 6, keep=1)
    assert len(store.versions("run")) == 1


def test_a_checkpoint_id_is_the_name(store):
    writer, state = StorageWriter("unused", store), step(0)
    dcp.save(step(1), storage_writer=writer, checkpoint_id="one")
    dcp.save(step(2), storage_writer=writer, checkpoint_id=Path("runs/two"))
    assert [entry.name for entry in store.list()] == ["one", "runs/two"]
    dcp.load(state, storage_reader=StorageReader("unused", store), checkpoint_id="one")
    assert state["number"] == 1


def test_a_save_is_copied_once_unless_its_values_outgrow_their_room(store, monkeypatch):
    copies, publish = [], store.publish
    monkeypatch.setattr(store, "publish", lambda *a, **k: copies.append(publish(*a, **k)))
    for size, total in [(1, 0), (9, 0), (MIB, 1), (MIB + MIB // 9, 1), (0, 1)]:
        state = {"a": torch.zeros(3), "log": None}
        dcp.save(
            {"a": torch.ones(3), "log": "x" * size}, storage_writer=StorageWriter("run", store)
        )
        dcp.load(state, storage_reader=StorageReader("run", store))
        assert (state["a"].tolist(), state["log"], len(copies)) == ([1, 1, 1], "x" * size, total)


class Interrupted(StorageWriter):
    """Calls `action` at one `point` of a save."""

    POINTS = "planned", "writing", "written"

    def __init__(self, point, action, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reach = lambda reached: action() if reached == point else None

    def write_data(self, plan, planner):
        self.reach("planned")
        resolve = planner.resolve_data

        def resolve_data(item):
            if item is plan.items[-1]:
                self.reach("writing")
            return resolve(item)

        planner.resolve_data = resolve_data
        results = super().write_data(plan, planner)
        self.reach("written")
        return results


def save_and_die(rank, store, victim, point):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    writer = Interrupted(point if rank == victim else None, die, "run", store, keep=1)
    with pytest.raises(RuntimeError):  # Gloo's.
        dcp.save(step(2), storage_writer=writer)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_last_step_and_no_memory(store, victim):
    save(store, 1, keep=1)
    for point in Interrupted.POINTS:
        on_ranks(2, save_and_die, store, victim, point, killed=victim)
        assert load(store) == 1
        assert_nothing_is_held(store)


def save_beside_a_failing_rank(rank, store):
    for victim in 0, 1:
        writer = Interrupted("writing" if rank == victim else None, lambda: 1 / 0, "run", store)
        with fails(ZeroDivisionError, ""):
            dcp.save(step(9), storage_writer=writer)
        assert load(store) == victim
        writer.reach = lambda point: None
        dcp.save(step(victim + 1), storage_writer=writer)
        assert load(store) == victim + 1


def test_a_rank_that_comes_after_the_coordinator_has_given_up_says_so(store):
    coordinator, planner = StorageWriter("run", store), DefaultSavePlanner()
    planner.set_up_planner(step(1))
    (plan,) = coordinator.prepare_global_plan([planner.create_local_plan()])
    del coordinator
    assert_nothing_is_held(store)
    with pytest.raises(tensord.Unavailable, match="the coordinator has died"):
        StorageWriter("run", store).write_data(plan, planner)


def test_a_failing_rank_fails_all_and_the_next_save_works(store):
    save(store, 0)
    on_ranks(2, save_beside_a_failing_rank, store)
    assert_nothing_is_held(store)


@pytest.mark.parametrize("point", Interrupted.POINTS)
def test_a_save_outlasts_a_killed_daemon(daemon, point):
    def restart():
        daemon.kill()
        daemon.start()
        assert load(daemon.store) == 1

    save(daemon.store, 1)
    dcp.save(step(2), storage_writer=Interrupted(point, restart, "run", daemon.store))
    assert load(daemon.store) == 2
    assert_nothing_is_held(daemon.store)


def reboot(daemon):
    daemon.lose_memory()
    daemon.start()


def save_to_disk(rank, store, numbers):
    for number in numbers:
        save(store, number, persist=True)


def test_a_reboot_leaves_a_whole_step(launch, tmp_path):
    daemon = launch("--data-dir", tmp_path)
    on_ranks(2, save_to_disk, daemon.store, [1, 2])
    daemon.store.flush("run")
    reboot(daemon)
    assert load(daemon.store) == 2

    on_ranks(2, save_to_disk, daemon.store, range(3, 9))
    writer = Interrupted("writing", lambda: reboot(daemon), "run", daemon.store, persist=True)
    with fails(tensord.Error, "run"):
        dcp.save(step(9), storage_writer=writer)
    assert 2 <= load(daemon.store) <= 8


def test_a_full_store_keeps_its_step(launch):
    store = launch("--memory-limit", "26MiB").store  # For keep + 1 steps.
    save(store, 1)
    with fails(tensord.OutOfMemory, "--memory-limit"):
        dcp.save(step(2, size=4 * MIB), storage_writer=StorageWriter("run", store))
    assert load(store) == 1
    for number in range(2, 12):
        save(store, number)
    assert load(store) == 11


class Overtaken(StorageReader):
    """The `early` rank opens the name, then calls `action`, and only then do the others open it."""

    def __init__(self, early, action, *arguments):
        super().__init__(*arguments)
        self.is_early, self.action = dist.get_rank() == early, action

    def read_metadata(self):
        if not self.is_early:
            dist.barrier()
        metadata = super().read_metadata()
        if self.is_early:
            self.action()
            dist.barrier()
        return metadata

    def read_data(self, plan, planner):
        """The coordinator is done, and its step has no name, before the other rank starts."""
        if dist.get_rank() > 0:
            dist.barrier()
            return super().read_data(plan, planner)
        done = super().read_data(plan, planner)
        self.action()
        dist.barrier()
        return done


def load_while_saving(rank, store):
    def saving(state):
        writer = StorageWriter("run", store, keep=1)
        return lambda: dcp.save(state, storage_writer=writer, no_dist=True)

    assert load(store, Overtaken(0, saving(step(2)), "run", store)) == 1
    assert load(store, Overtaken(1, saving(step(3)), "run", store)) == 3
    with fails(tensord.Conflict, "load again"):
        load(store, Overtaken(0, saving(step(4) | {"new": 1}), "run", store))


def test_all_ranks_load_one_step_while_others_are_saved(store):
    save(store, 1, keep=1)
    on_ranks(2, load_while_saving, store)
    assert_nothing_is_held(store)


def use_two_daemons(rank, stores):
    store = stores[rank]
    with fails(tensord.Unsupported, "different daemons"):
        save(store, 3)
    with fails(tensord.Conflict, "different daemons"):
        load(store)
    tensord.distributed.broadcast("run", src=1, store=store)
    assert load(store) == 2
    if rank == 0:
        store.publish("other", store.bundle("run"))
    dist.barrier()
    name = ["run", "other"][rank]
    with fails(tensord.InvalidArgument, "give all the same one"):
        dcp.save(step(3), storage_writer=StorageWriter(name, stores[0]))
    with fails(tensord.InvalidArgument, "give all the same one"):
        load(store, StorageReader(name, stores[0]))


def test_ranks_that_differ_in_daemon_or_name_are_refused(launch):
    stores = [launch().store, launch().store]
    save(stores[0], 1, keep=1)
    save(stores[1], 2, keep=1)
    on_ranks(2, use_two_daemons, stores)


def save_in_other_ways(rank, store):
    for number in 1, 2, 3:
        save(store, number, planner=DefaultSavePlanner(enable_plan_caching=True))
        assert load(store) == number
    assert store.bundle("run", version=store.versions("run")[0])["a"][0].item() == 2
    state = step(4)
    saved = dcp.async_save(state, storage_writer=StorageWriter("run", store))
    state["a"].zero_()
    saved.result()
    assert load(store) == 4
    with pytest.raises(tensord.Unsupported, match="use_collectives"):
        dcp.save(step(5), storage_writer=StorageWriter("run", store), use_collectives=False)


def test_cached_plans_and_async_save(store):
    on_ranks(2, save_in_other_ways, store)


def test_a_writer_serves_several_threads_and_can_be_pickled(store):
    both = threading.Barrier(2, timeout=PATIENCE)
    writer = Interrupted("writing", both.wait, "run", store)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda number: dcp.save(step(number), storage_writer=writer), [1, 2]))
    last = load(store)
    store.rollback("run")
    assert {last, load(store)} == {1, 2}
    dcp.save(step(3), storage_writer=pickle.loads(pickle.dumps(StorageWriter("run", store))))
    assert load(store) == 3


class Partial(DefaultSavePlanner):
    """Saves the first half of "a", as one rank of two would without a process group."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        plan.items[0].tensor_data.chunk.sizes = torch.Size([MIB // 4])
        return plan

    def lookup_object(self, index):
        value = super().lookup_object(index)
        return value[: MIB // 4] if index.fqn == "a" else value


def test_warm_memory_shows_nothing_of_its_last_use(store):
    for planner in DefaultSavePlanner(), Partial():
        store.create("dirty", 8 * MIB + 99_999, "uint8", fill=255)
        store.delete("dirty")
        save(store, 1, planner=planner)
        assert not store.bundle("run")["tensord.checkpoint"].numpy()[-9999:].any()
    assert store.bundle("run")["a"].tolist() == [1] * (MIB // 4) + [0] * (MIB // 4)
    state = step(7)
    dcp.load(state, storage_reader=StorageReader("run", store))
    assert state["a"].tolist() == [1] * (MIB // 4) + [7] * (MIB // 4)


class Casting(DefaultSavePlanner):
    def resolve_data(self, item):
        data = super().resolve_data(item)
        return data.double() if isinstance(data, torch.Tensor) else data


class Forgetful(DefaultSavePlanner):
    def finish_plan(self, plan):
        return dataclasses.replace(plan, items=plan.items[1:])


class Careless(DefaultSavePlanner):
    def finish_plan(self, plan):
        return dataclasses.replace(plan, storage_data=None)


class Repeating(DefaultSavePlanner):
    first = None

    def finish_plan(self, plan):
        self.first = self.first or plan
        return self.first


class Opaque(DefaultSavePlanner):
    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        return plans, dataclasses.replace(metadata, planner_data=object())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_what_cannot_be_saved_leaves_the_last_step(store, request):
    repeating = Repeating()
    save(store, 1, planner=repeating)
    gc.disable()  # The memory must not wait for a collection.
    request.addfinalizer(gc.enable)
    for planner, error, text in [
        (Casting(), tensord.InvalidArgument, "gave torch.float64"),
        (Forgetful(), tensord.InvalidArgument, "'a' that no rank has written"),
        (Careless(), tensord.Unsupported, "storage_data"),
        (repeating, tensord.Unsupported, "reused"),
        (Opaque(), tensord.Unsupported, "would have to be pickled"),
    ]:
        with fails(error, text):
            save(store, 2, planner=planner)
    for state, text in [
        ({"tensord.checkpoint": 1}, "reserved"),
        ({"odd": torch.empty(1, dtype=torch.complex32)}, "'odd'"),
    ]:
        with fails(tensord.Error, text):
            dcp.save(state, storage_writer=StorageWriter("run", store))
    with fails(tensord.Error, "--data-dir"):
        save(store, 2, persist=True)
    assert load(store) == 1
    assert_nothing_is_held(store)


def test_bad_arguments_and_names(store):
    for arguments in [(Path("run"),), ("run", "socket"), ("run", store, 0), ("run", store, True)]:
        with pytest.raises(tensord.InvalidArgument):
            StorageWriter(*arguments)
    with pytest.raises(tensord.NotFound):
        StorageReader("run", store).read_metadata()
    with pytest.raises(dcp.CheckpointException, match='"run"'):
        load(store)
    store.publish("run", step(1))
    with pytest.raises(tensord.InvalidArgument, match="did not save"):
        StorageReader("run", store).read_metadata()
    save(store, 2)
    assert load(store) == 2

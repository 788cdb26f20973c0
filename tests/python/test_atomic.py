"""Atomic tensors: every op, block and transaction happens whole or not at all."""

import asyncio
import contextlib
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, Holder, eventually, finish, fork

MIB = 2**20


class Failure(Exception):
    pass


@contextlib.contextmanager
def failing(lock, error=Failure):
    """The block ends in an exception, which is caught outside the lock."""
    with contextlib.suppress(error), lock as held:
        yield held
        raise error


def dying_in(lock, action):
    @contextlib.contextmanager
    def act():
        with lock():
            action()
            yield

    return Holder(act)


def bits(tensor):
    return tensor.numpy().tobytes()


@pytest.fixture
def bank(store):
    members = {"a": np.full(100, 5), "b": np.full((100, 8), 7), "step": np.int64([0])}
    store.publish("bank", members, atomic=True)
    return store.bundle("bank", readonly=False)


def state_of(bundle):
    return [(bits(member), member.version, member.torn) for member in bundle.values()]


def ops_on(view, rng):
    """Each op as a function of a view of that shape."""
    other = rng.random(view.shape, np.float32) + 1
    mask = other > 1.5
    ops = {
        "fill_": (3,),
        "zero_": (),
        "copy_": (other,),
        "add_": (other,),
        "sub_": (other[..., :1],),
        "mul_": (2,),
        "div_": (other.astype(np.float64),),
        "pow_": (3,),
        **dict.fromkeys(("neg_", "abs_", "sqrt_", "exp_", "log_", "relu_"), ()),
        "clamp_": (-0.1, 0.1),
        "lerp_": (np.asfortranarray(other), 0.5),
        "addcmul_": (other, other),
        "addcdiv_": (other, other),
        "masked_fill_": (mask, 9),
    }
    for name, arguments in ops.items():
        yield name, lambda t, name=name, arguments=arguments: getattr(t, name)(*arguments)
    for name in ("uniform_", "normal_"):
        yield name, lambda t, name=name: getattr(t, name)(seed=1)
    for dim, size in enumerate(view.shape):
        index = rng.integers(size, size=max(size // 3, 1))
        source = other.take(index, dim)
        for name in ("index_add_", "index_copy_"):
            yield name, lambda t, name=name, a=(dim, index, source): getattr(t, name)(*a)


VIEWS = {
    "whole": lambda t: t,
    "rows": lambda t: t[3:-2],
    "transposed": lambda t: t[1:].t(),
    "columns": lambda t: t[:, 5:22],
    "stepped": lambda t: t[::2, 1::3],
    "one column": lambda t: t[:, 7],
    "unaligned run": lambda t: t.view(-1)[3:-5],
    "permuted": lambda t: t.view(-1, 2, t.shape[1] // 2).permute(2, 0, 1),
}


@pytest.mark.parametrize("shape", [(12, 30), (700, 334)], ids=["small", "tiled"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_op_gives_what_a_plain_tensor_does_and_can_be_undone(store, view, shape):
    rng = np.random.default_rng(0)
    start = rng.standard_normal(shape, np.float32)
    store.publish("b", {"step": np.zeros(1), "t": start}, atomic=True)
    step, ours = store.bundle("b", readonly=False).values()
    plain = store.tensor(start)
    seen = set()
    for name, op in ops_on(view(plain), rng):
        seen.add(name)
        op(view(plain.copy_(start)))
        with failing(step.write()):
            op(view(ours))
            assert bits(ours) == bits(plain) != start.tobytes(), name
        assert bits(ours) == start.tobytes(), name
        op(view(ours))
        assert bits(ours) == bits(plain), name
        ours.copy_(start)
    assert seen == {n for n in dir(plain) if n.endswith("_") and n[0] != "_"} - {"resize_"}


@pytest.mark.parametrize("dtype", ["complex64", "bfloat16", "bool", "float8_e8m0fnu"])
def test_dtypes_that_ops_see_as_others_are_undone(store, dtype):
    layout = {"step": (1, "int64"), "t": ((50, 40), dtype)}
    with store.stage("b", layout, atomic=True) as staged:
        step, t = staged.values()
    raw, ones = t.view("uint8"), store.create(None, t.nbytes, "uint8", fill=1)
    ones = ones.view(dtype).view(t.shape)
    ops = [
        lambda: t.copy_(ones),
        lambda: t.index_copy_(0, [3], ones[:1]),
        t.normal_ if dtype == "complex64" else t.zero_,
    ]
    raw[::2].fill_(1)
    for op in ops:
        before = bits(raw)
        with failing(step.write()):
            op()
            assert bits(raw) != before
        assert bits(raw) == before


@pytest.mark.parametrize("width", [9, 25, 128, 5000])
def test_neighbouring_and_repeated_rows_are_undone_with_any_number_of_threads(store, width):
    rng = np.random.default_rng(width)
    start = rng.standard_normal((2 * MIB // width, width), np.float32)
    store.publish("b", {"step": np.zeros(1), "t": start}, atomic=True)
    step, t = store.bundle("b", readonly=False).values()
    threads = tensord.get_num_threads()
    for count in [1, 2, 5] * 5:
        rows = rng.integers(len(t) // 20, size=len(t) // 12)
        tensord.set_num_threads(count)
        with failing(step.write()):
            t.index_add_(0, rows, start[rows])
        tensord.set_num_threads(threads)
        assert bits(t) == start.tobytes()


def test_a_copy_beyond_the_caches_is_undone(store):
    source = store.create(None, 9 * MIB, fill=2)
    store.publish("b", {"step": np.zeros(1), "t": np.ones(9 * MIB, np.float32)}, atomic=True)
    step, t = store.bundle("b", readonly=False).values()
    with failing(step.write()):
        t.copy_(source)
    assert (t.numpy() == 1).all()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_any_exception_undoes_a_block(store, error):
    t = store.put("t", torch.ones(3, 3), atomic=True)
    with failing(t.write(), error):
        t.torch().addmm_(torch.ones(3, 3), torch.ones(3, 3))
    assert (t.tolist(), t.version, t.torn) == ([[1] * 3] * 3, 0, False)
    with t.write():
        t.torch().addmm_(torch.ones(3, 3), torch.ones(3, 3))
    assert (t.tolist(), t.version) == ([[4] * 3] * 3, 1)


def test_a_cancelled_task_is_undone(store):
    t = store.create("t", 4, atomic=True)

    async def write(entered):
        async with t.write():
            t.numpy()[:] = 1
            entered.set()
            await asyncio.sleep(PATIENCE)

    async def main():
        task = asyncio.create_task(write(entered := asyncio.Event()))
        await entered.wait()
        task.cancel()
        async with t.read():
            assert (t.tolist(), t.version) == ([0] * 4, 0)

    asyncio.run(main())


def test_a_guard_on_both_kinds_undoes_only_the_atomic(store):
    plain, atomic = store.create("p", 1), store.create("a", 1, atomic=True, undo_bytes=64)
    with failing(tensord.lock(write=[plain, atomic])):
        plain.numpy()[0] = atomic.numpy()[0] = 1
    assert [(t.item(), t.version) for t in (plain, atomic)] == [(1, 1), (0, 0)]


def wait_in_vain(tensor):
    with pytest.raises(tensord.Timeout):
        tensor.wait(0, 0.01)


LOOKS = {
    "an op": lambda t: t.tolist(),
    "a lock": lambda t: t.read().__enter__(),
    "torn": lambda t: t.torn,
    "numpy": lambda t: t.numpy(),
    "torch": lambda t: t.torch(),
    "wait": wait_in_vain,
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_any_look_through_a_read_only_handle_undoes_a_dead_writer(store, look):
    store.put("t", np.arange(5000), atomic=True)
    reader = store.open("t", readonly=True)
    kept = reader.numpy()
    with dying_in(lambda: store.open("t").write(), lambda: store.open("t").numpy().fill(-1)):
        assert (kept == -1).all()
    look(reader)
    assert (kept == np.arange(5000)).all()
    assert (reader.version, reader.torn) == (0, False)


def test_a_transaction_over_members_is_whole_or_nothing(store, bank):
    def transfer():
        bank["a"].index_add_(0, [1, 1, 50], [-1, -2, -3])
        bank["b"][40:42, 2].add_(3)
        bank["step"].numpy()[0] += 1

    before = state_of(bank)
    with failing(bank["step"].write()):
        transfer()
    with dying_in(bank["step"].write, transfer):
        pass
    assert store.bundle("bank").state()["a"].sum() == 500
    assert state_of(bank) == before
    with bank["step"].write():
        transfer()
    assert [(t.numpy().sum(), t.version) for t in bank.values()] == [(494, 1), (5606, 1), (1, 1)]


def test_members_have_one_lock_but_their_own_storages(store, bank):
    assert not bank["a"].shares_storage(bank["b"])
    with Holder(bank["a"].write), pytest.raises(tensord.Timeout), bank["b"].read(timeout=0):
        pass
    with bank["a"].read(), pytest.raises(tensord.InvalidArgument, match="cannot upgrade"):
        bank["b"].add_(1)
    assert bank["a"].add_(bank["b"][:, 0]).tolist() == [12] * 100
    for copy in (pickle.loads(pickle.dumps(bank)), pickle.loads(pickle.dumps(bank.reference()))):
        assert [bits(t) for t in copy.values()] == [bits(t) for t in bank.values()]
    assert copy.atomic


def test_random_kills_leave_whole_ops(store):
    t = store.create("t", 4 * MIB, "int32", atomic=True)
    rng = random.Random(0)

    def count():
        while True:
            t.add_(1)

    for _ in range(20):
        seen = t.version
        writer = fork.Process(target=count, daemon=True)
        writer.start()
        t.wait(seen + rng.randrange(3), PATIENCE)
        for _ in range(rng.randrange(100_000)):
            pass
        writer.kill()
        writer.join()
        with t.read():
            assert (t.numpy() == t.version).all()


def test_nested_blocks_each_happen_whole_or_not_at_all(bank):
    """Beside a model that copies everything at the start of each block."""
    rng = random.Random(0)
    model = {key: member.numpy().copy() for key, member in bank.items()}

    def part():
        start = rng.randrange(100)
        return rng.choice("ab"), slice(start, start + rng.randrange(30), rng.choice([1, 1, 3]))

    def block(depth):
        key, rows = part()
        before = {each: array.copy() for each, array in model.items()}
        try:
            with bank[key][rows].write() as held:
                for _ in range(rng.randrange(4)):
                    choice, (other, others) = rng.random(), part()
                    if choice < 0.3:
                        held.numpy()[...] += 1
                        model[key][rows] += 1
                    elif choice < 0.6 or depth == 3:
                        bank[other][others].add_(10)
                        model[other][others] += 10
                    else:
                        block(depth + 1)
                if rng.random() < 0.4:
                    raise Failure
        except Failure:
            model.update(before)
        assert all((bank[each].numpy() == array).all() for each, array in model.items())

    for _ in range(400):
        block(0)


def test_an_inner_block_undoes_ops_through_any_handle(bank):
    with bank["step"].write() as step, ThreadPoolExecutor(1) as pool:
        step.add_(1)
        with failing(bank["a"].write()):
            step.add_(10)
            with bank["b"].write() as b:
                pool.submit(b.add_, 1).result()
    assert [t.numpy().sum() for t in bank.values()] == [500, 5600, 1]


def test_a_task_that_fails_keeps_the_writes_of_its_neighbours(bank):
    async def write(i):
        async with bank["a"][i].write() as mine:
            mine.numpy()[...] = -i
            await asyncio.sleep(0)
            if i % 2:
                raise Failure

    async def main():
        async with bank["step"].write():
            await asyncio.gather(*map(write, range(6)), return_exceptions=True)

    asyncio.run(main())
    assert bank["a"][:6].tolist() == [0, 5, -2, 5, -4, 5]


def test_a_forked_child_that_leaves_the_block_undoes_nothing(bank):
    with contextlib.suppress(Failure), bank["a"].write(), bank["b"].write():
        bank["b"].fill_(1)
        if (child := os.fork()) == 0:
            raise Failure
        os.waitpid(child, 0)
    if child == 0:
        os._exit(0)
    assert (bank["b"].numpy().sum(), bank["b"].version) == (800, 1)


def test_a_stopped_writer_is_not_undone(store):
    t = store.create("t", 1, atomic=True)

    def write():
        with t.write():
            t.add_(1)
            os.kill(os.getpid(), signal.SIGSTOP)

    kept = t.numpy()
    writer = fork.Process(target=write, daemon=True)
    writer.start()
    eventually(lambda: kept[0] == 1)
    with pytest.raises(tensord.Timeout), t.read(timeout=0.05):
        pass
    eventually(lambda: os.kill(writer.pid, signal.SIGCONT) or t.version == 1)
    finish(writer)
    assert t.item() == 1


def test_autograd_notices_an_undo_and_not_another_members_write(store):
    store.publish("b", {"w": torch.ones(2), "step": torch.zeros(1)}, atomic=True)
    w, step = store.bundle("b", readonly=False).values()
    x = torch.ones(2, requires_grad=True)
    loss = (w.torch() * x).sum()
    step.add_(1)
    loss.backward()
    with failing(step.write()):
        loss = (w.add_(1).torch() * x).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("undo_bytes", [8 * 512, "4KiB"])
def test_a_write_that_needs_more_is_refused_and_changes_nothing(store, undo_bytes):
    t = store.create("t", (10_000, 128), atomic=True, undo_bytes=undo_bytes)
    plain = store.create("plain", 1)
    rows, ones = np.arange(9) * 1000, np.ones((18, 128), np.float32)
    message = "needs 4.5 KiB of undo log but 4.0 KiB of 4.0 KiB is free"
    with pytest.raises(tensord.OutOfMemory, match=f'index_add_ "t": the write {message}'):
        t.index_add_(0, rows, ones[:9])
    for refused in (t.zero_, t.write().__enter__, tensord.lock(write=[plain, t]).__enter__):
        with pytest.raises(tensord.OutOfMemory, match=r"needs at least .* more undo_bytes"):
            refused()
    assert (t.numpy().any(), t.version, plain.version) == (False, 0, 0)

    t.index_add_(0, np.tile(rows[:8], 2), ones[:16])
    with t[:4].write() as part:
        part.numpy()[:] += 1
        for refused in (t[4:9].exp_, t[4:9].write().__enter__):
            with pytest.raises(tensord.OutOfMemory, match=r"2\.0 KiB of 4\.0 KiB is free"):
                refused()
        t[2:8].add_(1)
    assert (t[:10, 0].tolist(), t.version) == ([3, 1, 2, 2, 1, 1, 1, 1, 0, 0], 2)


def test_the_log_counts_against_the_budget():
    with tensord.temporary("64MiB") as store:
        with pytest.raises(tensord.OutOfMemory):
            store.create("t", 40 * MIB, "uint8", atomic=True)
        store.create("t", 40 * MIB, "uint8", atomic=True, undo_bytes=MIB)
        assert 41 < store.status().used_bytes / MIB < 41.5
        store.create("u", 10 * MIB, "uint8", atomic=True)
        assert 61 < store.status().used_bytes / MIB < 62


def test_every_way_of_making_one(store, tmp_path):
    source = {"w": torch.arange(6.0)}
    store.put("put", source["w"], atomic=True)
    store.create("empty", 0, atomic=True).add_(1)
    store.publish("published", source, atomic=True)
    for suffix in ("safetensors", "pt"):
        store.save("published", tmp_path / f"w.{suffix}")
        store.load(suffix, tmp_path / f"w.{suffix}", atomic=True, undo_bytes=64)
        assert store.bundle(suffix).atomic
        assert store.open(f"{suffix}:w").tolist() == [0, 1, 2, 3, 4, 5]
    page = os.sysconf("SC_PAGESIZE")
    assert [(e.atomic, e.undo_bytes) for e in store.list()] == [
        (True, size) for size in (page, 64, page, page, 64)
    ]
    assert "atomic=True" in repr(store.create(None, 1, atomic=True))
    assert not store.put("put", source["w"], overwrite=True).atomic


def test_memory_that_is_used_again_brings_no_old_transaction(store):
    for value in range(4):
        t = store.put("t", np.full(MIB, value), overwrite=True, atomic=True)
        with dying_in(t.write, lambda t=t: t.zero_()):
            pass
        if value % 2:
            assert not t.torn
            assert (t.numpy() == value).all()


def test_bad_options(store):
    for options, error, message in [
        ({"undo_bytes": 64}, tensord.InvalidArgument, "only for an atomic"),
        ({"atomic": True, "undo_bytes": 0}, tensord.InvalidArgument, "positive"),
        ({"atomic": True, "undo_bytes": -1}, tensord.InvalidArgument, "positive"),
        ({"atomic": True, "undo_bytes": "much"}, tensord.InvalidArgument, "not a size"),
        ({"atomic": True, "undo_bytes": 1.5}, TypeError, "undo_bytes"),
        ({"atomic": True, "device": "cuda"}, tensord.Unsupported, "host memory"),
    ]:
        with pytest.raises(error, match=message):
            store.create("t", 4, **options)
        with pytest.raises(error, match=message):
            store.publish("t", {"w": np.ones(1)}, **options)
    assert store.list() == []


def test_exist_ok_gives_no_less_than_was_asked_for(store):
    store.create("plain", 4096)
    store.create("limited", 4096, atomic=True, undo_bytes=128)
    with pytest.raises(tensord.AlreadyExists, match="not atomic"):
        store.create("plain", 4096, exist_ok=True, atomic=True)
    with pytest.raises(tensord.AlreadyExists, match="holds only 128 B"):
        store.create("limited", 4096, exist_ok=True, atomic=True)
    assert store.create("limited", 4096, exist_ok=True, atomic=True, undo_bytes=100).atomic
    assert store.create("limited", 4096, exist_ok=True).atomic

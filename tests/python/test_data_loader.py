"""tensord.data.DataLoader beside PyTorch's."""

import collections
import os
import random
import signal

import numpy as np
import pytest
import tensord
import torch
from support import eventually, run_python
from tensord.data import DataLoader
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate
from trees import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

Pair = collections.namedtuple("Pair", "small large")
LARGE = (3, 160, 160)  # Two of these are too large to go inside a pickle.


class Mixed(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, i):
        noise = torch.rand(2), np.random.rand(3), random.random()
        pair = Pair(
            torch.tensor(i, dtype=torch.bfloat16), torch.full(LARGE, float(i)).permute(2, 0, 1)
        )
        return {"pair": pair, "noise": noise, "name": f"n{i}", "i": i, "none": torch.empty(0, 2)}


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for i in range(3 + 4 * worker.id if worker else 5):
            yield torch.full(LARGE, float(i)), torch.rand(())


class Images(Dataset):
    def __init__(self, at=None, fault=None):
        self.at, self.fault = at, fault

    def __len__(self):
        return 64

    def __getitem__(self, i):
        if i == self.at:
            self.fault()
        return torch.full((256, 1024), float(i))


def own_collate(samples):
    tokens = torch.cat([sample["pair"].large.flatten() for sample in samples])
    return {"tokens": tokens, "targets": tokens[1:], "sparse": torch.eye(2).to_sparse()}


def around_the_default(samples):
    batch = default_collate(samples)
    return batch["pair"].large.mul_(2)[:, ::2], batch["i"] + 1, np.ones(2)


def seed_again(worker):
    torch.manual_seed(worker)


def epochs(kind, dataset, count=1, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    loader = kind(dataset, **{"num_workers": 2, "batch_size": 4} | options)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Mixed(), {"shuffle": True, "count": 2}),
        (Mixed(), {"shuffle": True, "count": 2, "persistent_workers": True, "drop_last": True}),
        (Mixed(), {"num_workers": 0}),
        (Mixed(), {"batch_size": None, "worker_init_fn": seed_again}),
        (Mixed(), {"batch_size": 1, "batch_sampler": [[0], [3, 2, 1], [5, 5]], "num_workers": 3}),
        (Mixed(), {"collate_fn": own_collate}),
        (Mixed(), {"collate_fn": around_the_default}),
        (Mixed(), {"multiprocessing_context": "spawn", "num_workers": 1}),
        (Stream(), {"multiprocessing_context": "forkserver", "batch_size": 2}),
        (Stream(), {"count": 2}),
        (TensorDataset(torch.rand(12, 150_000)), {"batch_size": None}),
    ],
)
def test_it_yields_pytorchs_batches_in_its_order(store, dataset, options):
    expected = epochs(torch.utils.data.DataLoader, dataset, **options)
    assert_same(epochs(DataLoader, dataset, **options), expected)


def test_large_batches_are_in_the_store_and_views_stay_tied(store):
    batch = next(iter(DataLoader(Mixed(), 4, num_workers=1, store=store)))
    assert tensord.handle(batch["pair"].large) is not None
    assert tensord.handle(batch["i"]) is None
    batch = next(iter(DataLoader(Mixed(), 4, num_workers=1, collate_fn=own_collate)))
    assert tensord.handle(batch["tokens"]) is not None
    assert batch["targets"].data_ptr() == batch["tokens"][1:].data_ptr()


def test_a_batch_that_is_held_stays_whole_while_the_others_are_recycled(store):
    held = {}
    for i, batch in enumerate(DataLoader(Images(), 2, num_workers=2)):
        assert batch[:, -1, -1].tolist() == [2 * i, 2 * i + 1]
        if i % 5 == 0:
            held[i] = batch[1].add_(1)
    assert all(row.unique().tolist() == [2 * i + 2] for i, row in held.items())


def test_leaving_a_loop_early_leaks_nothing(store):
    def footprint():
        return store.status().used_bytes, len(os.listdir("/proc/self/fd"))

    next(iter(DataLoader(Images(), 2, num_workers=1)))
    eventually(lambda: footprint()[0] == 0)
    before = footprint()
    for _ in range(3):
        for batch in DataLoader(Images(), 4, num_workers=2, prefetch_factor=4):
            eventually(lambda: store.status().pinned_bytes > 0)
            del batch
            break
    eventually(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


def test_a_workers_exception_and_death_reach_the_caller(store):
    batches = iter(DataLoader(Images(5, lambda: {}["oops"]), 4, num_workers=1))
    next(batches)
    with pytest.raises(KeyError, match=r"(?s)in DataLoader worker process 0.*oops"):
        next(batches)
    assert next(batches)[0, 0, 0] == 8
    dying = Images(9, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(DataLoader(dying, 2, num_workers=2))


def test_a_full_store_slows_it_but_changes_nothing():
    with tensord.temporary("16MiB") as store:
        batches = list(DataLoader(Images(), 4, num_workers=2, store=store))
    assert torch.cat(batches)[:, 0, 0].tolist() == list(range(64))
    assert {tensord.handle(batch) is None for batch in batches} == {False, True}


def test_it_looks_like_pytorchs_to_other_libraries(store):
    loader = DataLoader(Mixed(), batch_size=4, num_workers=1, worker_init_fn=seed_again)
    iter(loader)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (len(loader), loader.worker_init_fn, loader.collate_fn) == (
        4,
        seed_again,
        default_collate,
    )
    with pytest.raises(TypeError, match="store must be"):
        DataLoader(Mixed(), store="/tmp/socket")


def test_a_table_is_a_dataset_for_it_too(store):
    table = store.table(None, {"x": (40_000, "float32"), "text": str})
    table.append({"x": np.random.rand(8, 40_000).astype("float32"), "text": list("abcdefgh")})
    assert_same(epochs(DataLoader, table), epochs(torch.utils.data.DataLoader, table))


def test_the_package_has_it_without_importing_pytorch_first():
    code = "import sys, tensord; print('torch' in sys.modules, tensord.data.DataLoader.__name__)"
    assert run_python(code) == "False DataLoader"

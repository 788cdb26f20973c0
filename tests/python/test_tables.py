"""Tables beside lists of rows, and what they refuse."""

import collections
import copy
import functools
import gc
import io
import multiprocessing
import pickle
import signal
import threading

import numpy as np
import pytest
import tensord
import torch
from support import DTYPES, PATIENCE, finish, fork, interrupt_at
from table_samples import DOCS, as_columns, docs, plain, random_fields, random_rows
from torch.utils.data import DataLoader, default_collate, random_split


@pytest.fixture
def table(scratch):
    table = scratch.table(None, DOCS)
    table.append(docs(0, 10))
    return table


def in_another_form(random, column, spec):
    """Each is a way in which users have the same values."""
    if spec in (str, bytes):
        forms = [tuple, iter, lambda rows: np.array(rows, object)]
    elif spec[1] in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        forms = [lambda rows: [row.astype("float64") for row in rows]]
    else:
        forms = [
            lambda rows: [row.tolist() for row in rows],
            lambda rows: [torch.from_numpy(row.copy()) for row in rows],
            lambda rows: [row[()] for row in rows],
            lambda rows: [row.astype(row.dtype.newbyteorder()) for row in rows],
        ]
        if column and len({row.shape for row in column}) == 1:
            forms += [np.stack, lambda rows: np.asfortranarray(np.stack(rows).astype("complex128"))]
    return [list, *forms][random.integers(len(forms) + 1)](column)


@pytest.mark.parametrize("seed", range(60))
def test_a_table_is_a_list_of_rows_and_a_ring_a_deque(scratch, seed):
    random = np.random.default_rng(seed)
    capacity = int(random.integers(1, 20)) if seed % 3 == 0 else None
    fields = random_fields(random, DTYPES, only_fixed=capacity is not None)
    table = scratch.table(None, fields, capacity)
    assert (table.fields, table.capacity) == (fields, capacity)
    model, appended = collections.deque(maxlen=capacity), 0
    for count in random.choice([0, 1, 2, 7, 25], 6):
        rows = random_rows(random, fields, count)
        columns = as_columns(rows, fields)
        given = {
            key: in_another_form(random, columns[key], fields[key]) for key in reversed(fields)
        }
        assert table.append(given) == appended
        model.extend(rows)
        appended += count
        size = len(model)
        assert (len(table), table.appended) == (size, appended)
        assert plain(list(table)) == plain(list(model))
        start, stop = random.integers(-30, 30, 2)
        indices = random.integers(-size, size, 5) if size else []
        for which in (indices, slice(start, stop), slice(start, None, -2), slice(None, stop, 3)):
            picked = list(model)[which] if isinstance(which, slice) else [model[i] for i in which]
            got = {
                key: [*map(np.asarray, v)] if isinstance(v, np.ndarray) else v
                for key, v in table[which].items()
            }
            assert plain(got) == plain(as_columns(picked, fields))
        assert plain([table[i] for i in indices]) == plain([model[i] for i in indices])
    for other in (pickle.loads(pickle.dumps(table)), copy.deepcopy(table)):
        assert (other.fields, other.capacity) == (fields, capacity)
        assert plain(list(other)) == plain(list(model))


@pytest.mark.parametrize("width", [1, 5000, 40_000])
def test_a_ring_wraps_around_at_any_size_of_batch(scratch, width):
    ring = scratch.table(None, {"x": (width, "int64"), "y": ((), "int64")}, capacity=11)
    end = 0
    for count in np.random.default_rng(0).integers(1, 30 if width > 1 else 9000, 25):
        numbers = np.arange(end, end := end + count)
        ring.append({"x": np.broadcast_to(numbers[:, None], (count, width)), "y": numbers})
        kept = np.arange(max(end - 11, 0), end)
        assert (ring[:]["x"] == kept[:, None]).all()
        assert ring["y"].tolist() == kept.tolist()


def test_views_are_read_only_and_outlast_growth_and_the_table(store):
    table = store.table("docs", DOCS)
    table.append(docs())
    row, column = table[2], table["emb"].numpy()
    for start in range(3, 300_000, 50_000):
        table.append(docs(start, 1) if start > 3 else docs(3, 100_000))
    assert table["emb"].shape == (len(table), 3)
    assert table["emb"].numpy()[-1, 0] == table["emb"].torch()[-1, 0] == 250_003
    assert np.shares_memory(table["emb"].numpy(), column)
    assert tensord.handle(table["emb"].numpy()[-1]).tolist() == [250_003] * 3
    assert not table["emb"].stale
    with table["emb"].read():
        table.append(docs(), timeout=0)
    store.delete("docs")
    assert table.stale
    assert table["emb"].stale
    del table
    gc.collect()
    store.status()
    assert (row["tokens"].tolist(), column[:, 0].tolist()) == ([2, 3], [0, 1, 2])
    with pytest.raises(ValueError, match="WRITEABLE"):
        row["emb"].flags.writeable = True


def test_copies_are_private(table, scratch):
    ring = scratch.table(None, {"x": (2, "int8")}, capacity=2)
    ring.append({"x": [[1, 2]]})
    column = ring["x"]
    for array in (table[[1]]["emb"], table[1:2]["tokens"][0], table["emb"].torch(), ring[0]["x"]):
        array += 1
    ring.append({"x": np.zeros((5, 2), "int8")})
    assert plain(table[:]) == plain(docs(0, 10))
    assert column.tolist() == [[1, 2]]
    for tensor in (column, table["emb"]):
        with pytest.raises(tensord.PermissionDenied, match="a table's field"):
            tensor[0] = 1


def test_indices_of_every_library(table):
    wanted = plain(table[np.array([7, 1])])
    for which in (
        [7, -9],
        range(7, 0, -6),
        torch.tensor([7, 1]),
        np.uint8([7, 1]),
        np.array([7, 0, 1])[::2],
    ):
        assert plain(table[which]) == wanted
    assert table[np.arange(10) % 6 == 1]["text"] == ["row 1 ż", "row 7 ż"]
    for index in (np.int32(7), np.array(7), torch.tensor(7), -3):
        assert table[index]["text"] == "row 7 ż"
    assert table[torch.tensor([7])]["text"] == ["row 7 ż"]
    assert table[[]]["emb"].shape == (0, 3)
    for index in (10, -11, 2**70, [0, 10], [True], np.uint64([2**64 - 1])):
        with pytest.raises(IndexError):
            table[index]
    for index in (
        True,
        np.True_,
        1.0,
        None,
        (0, 1),
        [0.5],
        [[0]],
        ...,
        {0},
        slice(0.5),
        slice(0, 1, 0),
    ):
        with pytest.raises(tensord.InvalidArgument):
            table[index]
    with pytest.raises(tensord.NotFound, match="no field"):
        table["absent"]


@pytest.mark.parametrize(
    ("key", "column", "complaint"),
    [
        ("extra", [1, 2], 'no field "extra"'),
        ("text", ["a"], '"text" has 1 rows, but field "emb" has 2'),
        (
            "emb",
            np.zeros((2, 4)),
            r'"emb": it is float32 \[3\], but the array has the shape \[2, 4\]',
        ),
        ("emb", np.zeros(3, "float32"), "put a single row in a list"),
        ("emb", [[1, 2, 3], [1, 2]], '"emb": row 1: .* shape'),
        ("emb", [[1e39, 0, 0]] * 2, "1e[+]39 does not fit in float32"),
        ("emb", np.full((2, 3), 1j), "does not fit in float32"),
        ("emb", np.ma.masked_equal(np.zeros((2, 3), "float32"), 0), "masked"),
        ("emb", ["abc", "def"], '"emb": row 0: expected numbers'),
        ("emb", None, '"emb": it must be a list or an array'),
        ("tokens", [[1], [2**31]], '"tokens": row 1: the value 2147483648 does not fit in int32'),
        ("tokens", [[1], [2**64]], '"tokens": row 1: .*does not fit'),
        ("tokens", [[1], np.uint32([2**31])], "does not fit in int32"),
        ("tokens", [[1], [1, 0.5]], "0.5 does not fit in int32"),
        ("tokens", torch.full((2, 1), torch.nan), "nan does not fit in int32"),
        ("tokens", [1, 2], "give a list of rows"),
        ("tokens", [[1], None], '"tokens": row 1'),
        ("text", "ab", "put a single row in a list"),
        ("text", {"a", "b"}, "not set"),
        ("text", ["a", b"b"], '"text": row 1: it must be a str, not bytes'),
        ("text", ["a", "\ud800"], "not valid UTF-8"),
        ("jpeg", [b"a", "b"], '"jpeg": row 1: it must be bytes, not str'),
        ("jpeg", b"ab", "put a single row in a list"),
    ],
)
def test_a_bad_batch_is_refused_by_field_and_appends_nothing(table, key, column, complaint):
    with pytest.raises(tensord.InvalidArgument, match=complaint):
        table.append(docs(10, 2) | {key: column})
    table.append(docs(10, 1))
    assert plain(table[:]) == plain(docs(0, 11))


def test_other_refusals(store):
    table = store.table("flags", {"done": ((), bool)})
    for rows, complaint in [
        ({}, '"done" is missing'),
        ({"done": [2]}, "2 does not fit in bool"),
        ([{"done": 1}], "not list"),
        ({1: [1]}, "must be a str"),
    ]:
        with pytest.raises(tensord.InvalidArgument, match=f"append .flags.: .*{complaint}"):
            table.append(rows)
    for fields in (
        {},
        {"a": int},
        {"a": (0, int)},
        {"a": ((2, None), int)},
        {"a": (None, str)},
        {1: str},
        [str],
    ):
        with pytest.raises(tensord.InvalidArgument):
            store.table("x", fields)
    for capacity in (0, -1, 1.5, 2**62):
        with pytest.raises(tensord.InvalidArgument):
            store.table("x", table.fields, capacity)
    with pytest.raises(tensord.AlreadyExists, match="a growing table"):
        store.table("flags", table.fields, 5)
    with pytest.raises(tensord.AlreadyExists):
        store.put("flags", [1], overwrite=True)
    with pytest.raises(tensord.Timeout):
        store.table("x", timeout=0.01)
    assert store["flags"].fields == table.fields
    assert [(e.name, e.kind, e.row_count) for e in store.list()] == [("flags", "table", 0)]


def test_threads_and_processes_append_whole_batches(store):
    table = store.table("log", {"stamp": ((), int), "text": str})
    contexts = fork, fork, multiprocessing.get_context("spawn")
    makers = [*(each.Process for each in contexts), threading.Thread, threading.Thread]
    code = "for _ in range(200): t.append({'stamp': [n] * 3, 'text': [str(n) * n] * 3})"
    workers = [
        make(target=exec, args=(code, {"t": table, "n": n})) for n, make in enumerate(makers)
    ]
    for worker in workers:
        worker.start()
    assert table.wait(rows=3000, timeout=PATIENCE) == 3000
    for worker in workers:
        worker.join()
    stamps = table["stamp"].numpy().reshape(-1, 3)
    assert (stamps == stamps[:, :1]).all()
    assert np.bincount(stamps[:, 0]).tolist() == [200] * 5
    assert table[:]["text"] == [str(n) * n for n in stamps.ravel()]


def test_ctrl_c_ends_a_wait_and_leaves_an_append_whole(table):
    def wait():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            table.wait(11)

    (waiter := fork.Process(target=wait)).start()
    finish(waiter)
    rows = collections.UserDict(docs(10, 2) | {"tokens": [torch.tensor([1]), (2.0,)]})
    step = 0
    while interrupt_at(step := step + 1, functools.partial(table.append, rows)):
        assert len(table) % 2 == 0
    assert step > 1
    assert table[-1]["tokens"].tolist() == [2]


def test_it_pickles_as_a_tensor_does(table):
    shared, values = (pickle.loads(pickle.dumps(x)) for x in (table.reference(), table))
    file = io.BytesIO()
    torch.save(table, file)
    shared.append(docs(10, 1))
    assert (len(table), len(values), values.stale) == (11, 10, True)
    assert values["emb"].numpy()[9, 0] == 9
    assert len(pickle.loads(pickle.dumps(values.reference()))) == 10
    assert pickle.loads(pickle.dumps(table["emb"].reference())).shape == (11, 3)
    with pytest.raises(tensord.PermissionDenied, match="reference"):
        values.append(docs())
    with torch.serialization.safe_globals([bytes]):
        table.append(torch.load(io.BytesIO(file.getvalue())))
    assert plain(table[11:]) == plain(docs(0, 10))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_takes_it_as_it_stands(scratch, workers):
    table = scratch.table(None, DOCS | {"label": ((), "int64"), "half": (1, "bfloat16")})
    table.append(docs(0, 50) | {"label": range(50), "half": np.arange(50)[:, None]})
    part = random_split(table, [43, 7], torch.Generator().manual_seed(0))[0]
    batches = list(DataLoader(part, batch_size=8, num_workers=workers))
    assert torch.cat([batch["label"] for batch in batches]).tolist() == part.indices
    for batch in batches:
        assert type(batch) is dict
        wanted = table[batch["label"]]
        assert torch.equal(batch["emb"], torch.from_numpy(wanted["emb"]))
        assert torch.equal(batch["half"][:, 0], batch["label"].bfloat16())
        assert plain([tokens.numpy() for tokens in batch["tokens"]]) == plain(wanted["tokens"])
        assert (batch["text"], batch["jpeg"]) == (wanted["text"], wanted["jpeg"])


def test_a_collate_function_gets_a_list_of_rows_that_it_may_edit(table):
    def collate(rows):
        rows.sort(key=lambda row: -len(row["tokens"]))
        for row in rows:
            row["emb"] *= 2
            row["length"] = len(row.pop("tokens"))
        return default_collate(rows)

    batch = next(iter(DataLoader(table, batch_size=3, collate_fn=collate)))
    assert (batch["emb"][:, 0].tolist(), batch["length"].tolist()) == ([4, 2, 0], [2, 1, 0])
    assert table[2]["emb"][0] == 2

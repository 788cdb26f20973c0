"""Tables to and from Arrow, pandas, Polars and their files."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tensord
from support import DTYPES, run_python
from table_samples import DOCS, as_columns, docs, plain, random_fields, random_rows


@pytest.mark.parametrize("seed", range(40))
def test_every_field_survives_arrow_and_its_files(scratch, tmp_path, seed):
    random = np.random.default_rng(seed)
    capacity = 9 if seed % 4 == 0 else None
    fields = random_fields(random, DTYPES, only_fixed=capacity is not None)
    table = scratch.table(name := f"arrow {seed}", fields, capacity)
    table.append(as_columns(random_rows(random, fields, seed % 13), fields))
    rows, arrow = list(table), pa.table(table)
    arrow.validate(full=True)
    for key, spec in fields.items():
        if spec in (str, bytes) or not any(word in spec[1] for word in ("bfl", "float8", "compl")):
            listed = [row[key] if spec in (str, bytes) else row[key].tolist() for row in rows]
            assert arrow[key].to_pylist() == listed

    other = scratch.table(None, fields)
    other.append(pa.concat_tables([arrow.slice(3), arrow.slice(1, 1)]))
    assert plain(list(other)) == plain(rows[3:] + rows[1:2])
    for file in (tmp_path / "t.arrow", tmp_path / "t.parquet"):
        scratch.save(name, file)
        scratch.load(name, file)
        loaded = scratch.table(name)
        assert (loaded.fields, loaded.capacity) == (fields, capacity)
        assert plain(list(loaded)) == plain(rows)
    assert pq.read_table(tmp_path / "t.parquet").equals(arrow)
    with pytest.raises(tensord.Conflict, match="replaced"):
        table.append(arrow)
    scratch.delete(name)


def test_arrow_gets_the_tables_own_memory(scratch):
    table = scratch.table(None, DOCS)
    table.append(docs(1, 4))
    before = pa.total_allocated_bytes()
    arrow = pa.table(table)
    assert pa.total_allocated_bytes() - before < 4096
    for key in ("emb", "tokens"):
        assert arrow[key].chunk(0).values.buffers()[1].address == table[0][key].ctypes.data
    del table
    assert arrow["text"].to_pylist() == docs(1, 4)["text"]


def test_pandas_and_polars_both_ways(scratch):
    table = scratch.table(None, DOCS | {"score": ((), "float64")})
    table.append(docs(0, 4) | {"score": [0.5, np.nan, 2, 3]})
    first = list(table)
    frame, polars = pd.DataFrame.from_arrow(table), pl.DataFrame(table)
    assert frame["text"].tolist() == polars["text"].to_list() == docs(0, 4)["text"]
    picked = frame.iloc[[3, 1, 0]]
    for rows in (picked, dict(picked.items()), polars[[3, 1, 0]], polars[[3, 1, 0]].to_dict()):
        start = table.append(rows)
        assert plain(list(table)[start:]) == plain([first[3], first[1], first[0]])


def test_other_layouts_of_the_same_values(scratch):
    table = scratch.table(None, {"m": ((2, 2), "float32"), "v": (None, "int8"), "s": str})
    matrices = np.arange(8.0).reshape(2, 2, 2)
    for m, v, s in [
        (
            pa.array(matrices.tolist()),
            pa.array([[1], []]),
            pa.array(["a", "a"]).dictionary_encode(),
        ),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(matrices),
            pa.ListViewArray.from_arrays([2, 0], [1, 0], [9, 9, 1]),
            pa.array(["a", "a"], pa.string_view()),
        ),
    ]:
        start = table.append(pa.record_batch({"s": s, "v": v, "m": m}))
        rows = table[start:]
        assert (rows["m"] == matrices).all()
        assert ([each.tolist() for each in rows["v"]], rows["s"]) == ([[1], []], ["a", "a"])


@pytest.mark.parametrize(
    ("key", "column", "complaint"),
    [
        ("text", ["a", None], "nulls"),
        ("tokens", [[1], None], "nulls"),
        ("emb", [[1.0, None, 3], [1, 2, 3]], "nulls"),
        ("emb", [[1, 2], [1, 2, 3, 4]], "a list has 2 items, where the shape has 3"),
        ("tokens", [[1], [2**40]], "does not fit in int32"),
        ("tokens", ["a", "b"], "but the column is string"),
        ("tokens", [[datetime.date(2000, 1, 1)]] * 2, "but the column is list"),
        ("text", [b"a", b"b"], "it is str, but the column is binary"),
        ("text", pa.array([b"a", b"\xff"]).view(pa.string()), "UTF-8"),
        ("extra", [1, 2], ""),
    ],
)
def test_a_bad_batch_is_refused_by_field(scratch, key, column, complaint):
    table = scratch.table(None, DOCS)
    good = docs(0, 2) | {"emb": [[0, 0, 0]] * 2}
    with pytest.raises(tensord.InvalidArgument, match=f"field .{key}.*{complaint}"):
        table.append(pa.table(good | {key: column}))
    assert len(table) == 0


def test_files_that_others_wrote(store, tmp_path):
    arrow = pa.table(
        {
            "id": range(3000),
            "image": [{"bytes": b"\0" * (i % 3), "path": None} for i in range(3000)],
            "score": np.linspace(0, 1, 3000),
            "when": [datetime.datetime(2000, 1, 1)] * 3000,
            "price": [decimal.Decimal("1.5")] * 3000,
        }
    )
    pq.write_table(arrow, tmp_path / "parquet", row_group_size=700, compression="zstd")
    pyarrow.feather.write_feather(arrow, tmp_path / "feather", chunksize=700)
    with pa.ipc.new_stream(tmp_path / "stream", arrow.schema) as writer:
        writer.write_table(arrow, 700)
    for file in tmp_path.iterdir():
        with pytest.raises(tensord.Unsupported, match=r"skip=\['image.path', 'when', 'price'\]"):
            store.load("t", file)
        store.load("t", file, "float16", skip=["image.path", "when", "price"])
        table = store.table("t")
        assert table.fields == {"id": ((), "int64"), "image.bytes": bytes, "score": ((), "float16")}
        assert (len(table), table[2999]["image.bytes"], table[2999]["score"]) == (3000, b"\0\0", 1)


def test_a_failed_load_or_save_changes_nothing(store, tmp_path):
    store.table("t", DOCS).append(docs(0, 2000))
    store.put("tensor", [1])
    for name in ("t.parquet", "t.arrow"):
        store.save("t", file := tmp_path / name)
        whole = file.read_bytes()
        middle = len(whole) // 2
        for damaged in (
            whole[:middle],
            whole[:8],
            whole.replace(b"tokens", b"\xffokens"),
            whole[:200] + b"\xff" * middle + whole[200 + middle :],
        ):
            file.write_bytes(damaged)
            with pytest.raises(tensord.InvalidArgument, match=name):
                store.load("t", file)
        file.write_bytes(whole)
        with pytest.raises(tensord.Unsupported, match="persist"):
            store.load("t", file, persist=True)
        with pytest.raises(tensord.AlreadyExists):
            store.load("tensor", file)
    pq.write_table(pa.table({"n": [1] * 5000 + [None]}), tmp_path / "nulls", row_group_size=1000)
    with pytest.raises(tensord.InvalidArgument, match="'n': it has nulls"):
        store.load("t", tmp_path / "nulls")
    for name, file in [("t", "x.safetensors"), ("t", "x.pt"), ("tensor", "x.parquet")]:
        with pytest.raises(tensord.InvalidArgument, match="Arrow and Parquet"):
            store.save(name, tmp_path / file)
    assert not list(tmp_path.glob("x*"))
    assert plain(store.table("t")[:]) == plain(docs(0, 2000))


def test_pyarrow_is_optional(store):
    printed = run_python("""
        import pickle, sys, tensord
        sys.modules["pyarrow"] = sys.modules["torch"] = None
        table = tensord.connect().table("t", {"a": str})
        table.append({"a": ["x"]})
        print(pickle.loads(pickle.dumps(table)).__getitems__([0]))
        try:
            tensord.connect().save("t", "t.parquet")
        except tensord.Unsupported as error:
            print("need pyarrow" in str(error))
    """)
    assert printed == "[{'a': 'x'}]\nTrue"


def test_pyarrow_needs_no_pandas(store, tmp_path):
    printed = run_python(f"""
        import sys, tensord
        class NoPandas:
            def find_spec(self, name, *_):
                if name == "pandas":
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, NoPandas())
        store = tensord.connect()
        table = store.table("t", {{"a": (None, "float16"), "b": ((), bool)}})
        table.append({{"a": [[1]], "b": [1]}})
        store.save("t", "{tmp_path}/t.parquet")
        store.load("t", "{tmp_path}/t.parquet")
        print(store["t"][0]["a"])
    """)
    assert printed == "[1.]"

"""Tables, beside LMDB and numpy.memmap."""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import lmdb
import numpy as np
import tensord
from tensor_cases import statement
from timing import MI, ROUNDS, Case, Timer, format_time

ROWS = 1_000_000
WIDTH = 128  # Floats in a row, which makes 512 bytes.
SAMPLES: dict[str, Any] = {"tokens": (None, "int32"), "text": str}
VECTORS: dict[str, Any] = {"emb": (WIDTH, "float32")}


def samples(count: int) -> dict[str, list[Any]]:
    """About 128 tokens and 512 characters in each."""
    lengths = np.random.default_rng(0).integers(16, 240, count)
    return {
        "tokens": [np.arange(length, dtype=np.int32) for length in lengths],
        "text": ["word" * length for length in lengths],
    }


def database() -> lmdb.Environment:
    """On tmpfs, and without syncing."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return lmdb.open(folder, map_size=8 << 30, sync=False, metasync=False, writemap=True)


def put_samples(environment: lmdb.Environment, keys: Iterator[int], batch: dict[str, Any]) -> None:
    """One transaction, with one value for each row: the tokens' size, the tokens and the text."""
    with environment.begin(write=True) as transaction:
        for tokens, text in zip(batch["tokens"], batch["text"], strict=True):
            value = b"".join((len(tokens).to_bytes(4, "little"), tokens, text.encode()))
            transaction.put(next(keys).to_bytes(8, "big"), value, append=True)


def put_vectors(environment: lmdb.Environment, keys: Iterator[int], batch: dict[str, Any]) -> None:
    with environment.begin(write=True) as transaction:
        for row in batch["emb"]:
            transaction.put(next(keys).to_bytes(8, "big"), row, append=True)


def one_row(store: tensord.Store) -> tuple[Timer, Timer]:
    """LMDB keeps one transaction open, and copies nothing."""
    table, environment, keys = store.table(None, SAMPLES), database(), itertools.count()
    batch = samples(ROWS // 100)
    for _ in range(100):
        table.append(batch)
        put_samples(environment, keys, batch)
    get = environment.begin(buffers=True).get

    def read(index: int) -> dict[str, Any]:
        value: Any = get(index.to_bytes(8, "big"))
        count = int.from_bytes(value[:4], "little")
        tokens = np.frombuffer(value, np.int32, count, 4)
        return {"tokens": tokens, "text": str(value[4 + 4 * count :], "utf-8")}

    indices = itertools.cycle(np.random.default_rng(1).permutation(ROWS).tolist())
    return (
        statement("table[next(indices)]", 50_000, table=table, indices=indices),
        statement("read(next(indices))", 50_000, read=read, indices=indices),
    )


def gather(store: tensord.Store) -> tuple[Timer, Timer]:
    table = store.table(None, VECTORS)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        mapped = np.memmap(file.name, np.float32, "w+", shape=(ROWS, WIDTH))
    mapped[:] = 1
    for part in np.split(mapped, 100):
        table.append({"emb": part})
    batches = itertools.cycle(np.random.default_rng(1).integers(ROWS, size=(4000, 256)))
    ours, theirs = (statement("t[next(b)]", 500, t=each, b=batches) for each in (table, mapped))
    return ours, theirs


def appends(store: tensord.Store, rows: int, are_samples: bool) -> tuple[Timer, Timer]:
    """Both grow throughout, so getting memory is part of the time."""
    fields, put = (SAMPLES, put_samples) if are_samples else (VECTORS, put_vectors)
    batch: Any = samples(rows) if are_samples else {"emb": np.ones((rows, WIDTH), np.float32)}
    theirs = functools.partial(put, database(), itertools.count())
    count = 40_000 // rows
    return (
        statement("append(batch)", count, append=store.table(None, fields).append, batch=batch),
        statement("append(batch)", count, append=theirs, batch=batch),
    )


def table_cases(store: tensord.Store) -> Iterator[Case]:
    yield Case(
        "table: one random row of tokens and text / LMDB with `np.frombuffer`",
        1,
        lambda: one_row(store),
        "a table's random row / LMDB",
    )
    yield Case("table: 256 random rows of 512 bytes / `np.memmap`", 1.5, lambda: gather(store))
    for are_samples, rows in itertools.product((False, True), (1, 1000)):
        what = (
            f"{rows:,} row{'s' * (rows > 1)} of {'tokens and text' if are_samples else '512 bytes'}"
        )
        prepare = functools.partial(appends, store, rows, are_samples)
        yield Case(f"table: appending {what} / an LMDB transaction", 2, prepare)


OPEN = """
import sys, time, tensord
def private_bytes():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return sum(int(fields[key].split()[0]) for key in ("RssAnon", "VmPTE")) * 1024
store = tensord.connect(sys.argv[1])
before, start = private_bytes(), time.perf_counter()
table = store.table("large")
table[len(table) - 1]
print(time.perf_counter() - start, private_bytes() - before)
"""


def report_tables(store: tensord.Store) -> None:
    """What has no peer: opening a large table in a new process, and memory as a table grows."""
    table = store.table("large", {"label": ((), "int64"), "tokens": (None, "int32"), "text": str})
    count = 1000
    batch = {
        "label": np.arange(count),
        "tokens": np.ones((count, 6), np.int32),
        "text": ["twenty-four bytes of it."] * count,
    }
    row_bytes, ratios = 8 + 2 * (8 + 24), []
    while len(table) < 10_000_000:
        table.append(batch)
        if len(table) * row_bytes > 8 * MI:
            ratios.append(store.list("large")[0].nbytes / (len(table) * row_bytes))
    command = [sys.executable, "-c", OPEN, store.socket]
    rounds = [map(float, subprocess.check_output(command).split()) for _ in range(ROUNDS)]
    seconds, private = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"\nA new process opens a table of 10,000,000 rows and reads one in {format_time(seconds)} "
        f"(target: 2 ms), with {private / 1024:.0f} KiB of private memory (target: 1,024).\n"
        f"From 8 MiB on, the table took at most {max(ratios):.2f} times its data and offsets "
        f"(target: 1.25), and {ratios[-1]:.2f} in the end."
    )
    store.delete("large")

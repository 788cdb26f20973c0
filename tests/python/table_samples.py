"""Seeded fields and rows for the tests of tables."""

import ml_dtypes
import numpy as np

DOCS = {"emb": (3, "float32"), "tokens": (None, "int32"), "text": str, "jpeg": bytes}
TEXTS = ["", "a", "żółć", "a\0b\0", "日本語", "🙂\r\n", "=1+1", '"' * 300]


def docs(start=0, count=3):
    numbers = range(start, start + count)
    return {
        "emb": np.repeat(np.float32(numbers), 3).reshape(-1, 3),
        "tokens": [np.arange(i % 5, dtype="int32") + i for i in numbers],
        "text": [f"row {i} ż" for i in numbers],
        "jpeg": [bytes([i % 256]) * (i % 4) for i in numbers],
    }


def random_fields(random, dtypes, only_fixed=False):
    shapes = [(), (1,), (5,), (2, 3)] + ([] if only_fixed else [(None,), (None, 2), str, bytes])
    fields = {}
    for i in range(random.integers(1, 6)):
        shape = shapes[random.integers(len(shapes))]
        fields[f"k{i}.ż"] = shape if shape in (str, bytes) else (shape, str(random.choice(dtypes)))
    return fields


def random_value(random, spec):
    if spec is str:
        return TEXTS[random.integers(len(TEXTS))]
    if spec is bytes:
        return random.bytes(random.integers(5))
    shape = [random.integers(4) if size is None else size for size in spec[0]]
    dtype = getattr(ml_dtypes, spec[1], spec[1])
    return np.asarray(random.integers(0, 2 if dtype == "bool" else 8, shape)).astype(dtype)


def random_rows(random, fields, count):
    return [{key: random_value(random, spec) for key, spec in fields.items()} for _ in range(count)]


def as_columns(rows, fields):
    return {key: [row[key] for row in rows] for key in fields}


def plain(value):
    """Something that == compares exactly, with dtypes and shapes."""
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    return value

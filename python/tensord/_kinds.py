"""The types of a state that are stored as other ones, such as a set as a list.

A value is split into its content, which takes its place in the state, and a detail, which goes
into the note. The kinds' names are a stored format. Nothing here runs code that a bundle names.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from tensord import _imports
from tensord._arrays import is_torch

_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}


class CannotStore(Exception):
    """Its text is the type, or whatever else is in the way. Whoever catches it knows the key."""


class Kind(NamedTuple):
    """`split` gives (content, detail), and `join` takes the type and those two."""

    split: Callable[[Any], tuple[object, object]]
    join: Callable[[Any, Any, Any], object] = lambda kind, content, _: kind(content)
    is_plain: bool = False  # Whether torch.load takes it by default.


def descr_of(dtype: np.dtype[Any]) -> str:
    with contextlib.suppress(ValueError):
        descr = repr(dtype.str if dtype.names is None else dtype.descr)
        if dtype_of(descr) == dtype:
            return descr
    raise CannotStore(f"NumPy's dtype {dtype}")


def dtype_of(descr: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(ast.literal_eval(descr))
    if dtype.hasobject:
        raise ValueError("an array of objects cannot be read from bytes")
    return dtype


def _spread(kind: Any, content: Any, _: object) -> object:
    return kind(*content)


def _ordered_dict(kind: Any, content: Any, attributes: Any) -> object:
    result = kind(content)
    vars(result).update(attributes or {})
    return result


def _attributes_of(ordered: Any) -> object:
    """Above all a state dict's `_metadata`, without what modules assume anyway."""
    attributes = {name: value for name, value in vars(ordered).items() if name not in ordered}
    versions = attributes.get("_metadata")
    if isinstance(versions, dict) and all(isinstance(note, dict) for note in versions.values()):
        attributes["_metadata"] = {
            path: kept
            for path, note in versions.items()
            # That entry is left by a load with assign=True.
            if (kept := {k: v for k, v in note.items() if k != "assign_to_params_buffers"})
            and kept != {"version": 1}
        }
    return attributes or None


def _datetime(value: Any) -> tuple[object, object]:
    if value.tzinfo is not None and type(value.tzinfo).__name__ != "timezone":
        raise CannotStore("a datetime whose zone is more than an offset")
    return value.isoformat(), None


def _gradient(tensor: Any) -> tuple[object, object]:
    return tensor, tensor.requires_grad


def _strings(array: Any) -> tuple[object, object]:
    if hasattr(array.dtype, "na_object"):
        raise CannotStore("an array of strings that may be missing")
    return array.ravel().tolist(), list(array.shape)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name, fields, rename=True)


def _torch_dtype(kind: type, name: str, _: object) -> object:
    return {str(d): d for d in vars(sys.modules["torch"]).values() if type(d) is kind}[name]


_SET = Kind(lambda items: (sorted(items, key=repr), None))
_TEXT = Kind(lambda value: (str(value), None))
_BOUNDS = Kind(lambda value: ([value.start, value.stop, value.step], None), _spread)
_NAMESPACE = Kind(lambda value: (vars(value), None), lambda kind, names, _: kind(**names))
_ORDERED = Kind(lambda value: (dict(value), _attributes_of(value)), _ordered_dict, True)

# By the type's name. Its module is imported only to make one.
KINDS = {
    "builtins.bytearray": Kind(lambda value: (bytes(value), None), is_plain=True),
    "builtins.complex": Kind(lambda z: ([z.real, z.imag], None), _spread, True),
    "builtins.frozenset": _SET,
    "builtins.range": _BOUNDS,
    "builtins.set": _SET._replace(is_plain=True),
    "builtins.slice": _BOUNDS,
    "argparse.Namespace": _NAMESPACE,
    "types.SimpleNamespace": _NAMESPACE,
    "collections.Counter": Kind(lambda counts: (dict(counts), None), is_plain=True),
    "collections.OrderedDict": _ORDERED,
    "collections.defaultdict": Kind(
        lambda d: (dict(d), next((n for n, f in _FACTORIES.items() if f is d.default_factory), "")),
        lambda kind, content, factory: kind(_FACTORIES.get(factory), content),
    ),
    "collections.deque": Kind(lambda q: (list(q), q.maxlen), lambda kind, *parts: kind(*parts)),
    "datetime.date": Kind(_TEXT.split, lambda kind, text, _: kind.fromisoformat(text)),
    "datetime.datetime": Kind(_datetime, lambda kind, text, _: kind.fromisoformat(text)),
    "datetime.timedelta": Kind(lambda t: ([t.days, t.seconds, t.microseconds], None), _spread),
    "decimal.Decimal": _TEXT,
    "fractions.Fraction": Kind(lambda f: ([f.numerator, f.denominator], None), _spread),
    "pathlib.PosixPath": _TEXT,
    "pathlib.PurePosixPath": _TEXT,
    "pathlib.PureWindowsPath": _TEXT,
    "numpy.bytes_": Kind(lambda value: (bytes(memoryview(value)), None)),
    "numpy.dtype": Kind(lambda dtype: (descr_of(dtype), None), lambda _, d, __: dtype_of(d)),
    "numpy.str_": Kind(lambda value: (str.__str__(value), None)),
    "torch.Size": Kind(lambda size: (tuple(size), None), is_plain=True),
    "torch.device": _TEXT._replace(is_plain=True),
    "torch.dtype": Kind(_TEXT.split, _torch_dtype, True),
    "torch.nn.parameter.Parameter": Kind(_gradient, lambda kind, *parts: kind(*parts)),
    # The rest are not types' names.
    "module": _ORDERED,  # Its state dict.
    "requires_grad": Kind(_gradient, lambda _, tensor, needs: tensor.requires_grad_(needs)),
    "namedtuple": Kind(
        lambda value: (tuple(value), [type(value).__name__, *value._fields]),
        lambda _, items, names: _named_tuple(*names)(*items),
    ),
    "big-endian": Kind(
        lambda array: (array.astype(array.dtype.newbyteorder("=")), None),
        lambda _, array, __: array.astype(array.dtype.newbyteorder(">")),
    ),
    "StringDType": Kind(_strings, lambda _, texts, shape: np.array(texts, "T").reshape(shape)),
    "huge": Kind(lambda number: (hex(number), None), lambda _, text, __: int(text, 16)),
    "pathless item": Kind(
        lambda item: (item.tobytes(), descr_of(item.dtype)),
        lambda _, data, descr: np.frombuffer(data, dtype_of(descr))[0],
    ),
}


def name_of(kind: type) -> str:
    """As in KINDS. Python 3.13 has its paths in pathlib._local."""
    return f"{kind.__module__.removesuffix('._local')}.{kind.__qualname__}"


def kind_of(value: Any, has_path: bool) -> str | None:
    """Its name in KINDS, if it is stored as something else."""
    if (name := name_of(type(value))) in KINDS:
        return name
    if isinstance(value, np.ndarray):
        is_swapped = value.dtype.byteorder == ">" and value.dtype.kind in "iufc"
        return "big-endian" if is_swapped else "StringDType" if value.dtype.kind == "T" else None
    if isinstance(value, np.generic):
        return None if has_path else "pathless item"
    if isinstance(value, OrderedDict) and "_metadata" in vars(value):  # A state dict's subclass.
        return "collections.OrderedDict"
    if isinstance(value, np.dtype):
        return "numpy.dtype"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple"
    if is_torch(value):
        return "requires_grad" if value.requires_grad else None
    return "huge" if type(value) is int else None


@functools.cache
def type_named(name: str) -> Any:
    """The type of one of KINDS, if it has one."""
    module, _, attribute = ("collections.OrderedDict" if name == "module" else name).rpartition(".")
    if module.startswith("torch"):
        _imports.require_torch(f"a {name}")
    with _imports.lock:
        return getattr(import_module(module), attribute) if module else None


def join(name: str, content: object, detail: object) -> object:
    return KINDS[name].join(type_named(name), content, detail)

"""The metadata that says how a bundle's members make a state. It is a stored format.

A state is a tree. Each of its leaves is in the bundle under its path, joined with dots: an array as
a member, and a number or a string as metadata. The note STATE has the rest, as a JSON object:

    "tree"     the root's node; by default an empty dict
    "rest"     "tensor" or "array": the type of the members that no node stands for, which go into
               the root under their own keys. So a flat dict needs no nodes
    "buffers"  members that are no part of the tree: modules' non-persistent buffers
    "pickled"  whether it was read from a checkpoint of PyTorch's that has more than plain data

A node is a JSON scalar, which stands for itself, or one of these. KEY is its path.

    ["tensor"], ["array"], ["item"]    the member KEY, as a torch tensor, a NumPy array or scalar
    ["member"]                         the same, where the source was a tensord.Tensor
    ["text"], ["json"]                 the metadata KEY, as it is or parsed
    ["bytes"]                          the member KEY#bytes
    ["long", "list" or "tuple"]        the scalars in the member KEY#json
    ["numbers", node]                  a list that is the member KEY, and has the node's digits
    ["hex", text]                      bytes that have no path, such as a dict's key
    ["skipped"]                        nothing, in place of an item of a list
    ["list", nodes], ["tuple", nodes]
    ["dict", entries]                  each is [key's node, value's node], and then the key's part
                                       of the path if that key is neither a string nor an integer
    [kind, node, node]                 one of _kinds.KINDS, from its content and its detail
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensord._errors import InvalidArgument, WrongType

STATE = "tensord.state"
# {KEY: {"kind": ..., ...}}, for sparse and quantized tensors, whose parts are the members KEY#PART.
COMPOSITES = "tensord.composites"
# {KEY: the "descr" of a .npy header}, for arrays whose dtypes no tensor has. Each is the member
# KEY#bytes, which has one more dimension, for the bytes of an element.
ARRAYS = "tensord.arrays"
# {KEY: ""}, for the keys that have been skipped since STATE was written.
SKIPPED = "tensord.skipped"

Node = Any


def read(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    """An absent note is empty."""
    try:
        note = json.loads(metadata.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise inconsistent(name, error) from None
    if not isinstance(note, dict):
        raise inconsistent(name, "it is not an object")
    return note


def written(note: object) -> str:
    return json.dumps(note, separators=(",", ":"))


def inconsistent(name: str, cause: object) -> InvalidArgument:
    return InvalidArgument(f"the metadata {name!r} is inconsistent: {cause!r}")


def keys_to_skip(skip: str | Iterable[str] | None) -> list[str]:
    keys = [skip] if isinstance(skip, str) else [] if skip is None else skip
    if isinstance(keys, Iterable):
        keys = list(keys)
        if all(isinstance(key, str) for key in keys):
            return keys
    raise WrongType("skip must be a key or a list of keys, such as ['optimizer.state', 'args']")


def is_skipped(key: str, skip: Collection[str]) -> bool:
    """Whether it is one of those keys, or under one."""
    return key in skip or any(c in "./#@" and key[:i] in skip for i, c in enumerate(key))

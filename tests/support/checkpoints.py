"""Bundles that are one number over and over, so that a mix of two shows."""

import numpy as np
from harness import MIB


def save(store, name, value, size=MIB, **options):
    return store.publish(name, {"w": np.full(size, value, "uint8"), "value": value}, **options)


def value_of(bundle):
    state = bundle.state(copy=False)
    assert (state["w"] == state["value"]).all()
    return state["value"]


def load(store, name, **options):
    return value_of(store.bundle(name, **options))


def names(store):
    return [entry.name for entry in store.list()]


def in_memory(store):
    return [entry.name for entry in store.list() if not entry.only_on_disk]


def files(folder):
    return sorted(path for path in folder.iterdir() if path.suffix == ".bundle")

"""Copies that are large enough to be cut into pieces, shared among threads and streamed."""

import ctypes
import mmap

import numpy as np

MIB = 2**20


def test_members_of_any_size_and_place_in_a_page_arrive_whole(store):
    rng = np.random.default_rng(0)
    sizes = [0, 1, MIB // 4 - 1, MIB // 4, 2 * MIB, 2 * MIB + 1, *rng.integers(1, 5 * MIB, 14)]
    for _ in range(3):  # The last goes into the memory of the first.
        state = {}
        for i, size in enumerate(sizes):
            start = rng.integers(4096)
            state[str(i)] = np.frombuffer(rng.bytes(int(size) + 4096), "uint8")[start:][:size]
        store.publish("large", state)
        arrays = store.bundle("large").numpy()
        assert [key for key in state if not np.array_equal(arrays[key], state[key])] == []


def test_a_state_of_any_sizes_comes_back_whole_and_each_copy_outlives_the_others(store):
    rng = np.random.default_rng(1)
    edge = 8 * mmap.PAGESIZE  # From here on, copies share a mapping.
    sizes = [0, 1, edge - 1, edge, 0, edge + 1, 2 * MIB + 1, *rng.integers(1, 3 * MIB, 9)]
    state = {str(i): np.frombuffer(rng.bytes(size), "uint8") for i, size in enumerate(sizes)}
    state["tied"] = state["6"][5:]
    store.publish("large", state)
    copies = store.bundle("large").state()
    store.delete("large")
    assert np.shares_memory(copies["tied"], copies["6"])
    for key in rng.permutation(list(state)):
        assert [key for key in copies if not np.array_equal(copies[key], state[key])] == []
        del copies[key]


def resident_bytes(address, size):
    pages = (ctypes.c_ubyte * (size // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def test_one_value_of_a_state_keeps_no_memory_of_the_others(store):
    store.publish("large", {key: np.ones(3 * MIB, "uint8") for key in "abc"})
    state = store.bundle("large").state()
    starts = [array.ctypes.data for array in state.values()]
    del state["a"], state["c"]
    assert [resident_bytes(start, 3 * MIB) for start in starts] == [0, 3 * MIB, 0]

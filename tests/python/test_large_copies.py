"""Copies that are large enough to be cut into pieces, shared among threads and streamed."""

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

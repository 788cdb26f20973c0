"""pin_memory() where there is no GPU. The rest is in tests/cuda."""

import pytest
import tensord
from torch.utils.data._utils.pin_memory import pin_memory


@pytest.fixture
def batch(store):
    store.publish("m", {"w": [1]})
    return [store.create("x", 3), store.bundle("m"), store.channel("c", 3)]


def test_it_is_unsupported_with_the_reason(batch):
    for each in batch:
        with pytest.raises(tensord.Unsupported, match=f'"{each.name}": CUDA is unavailable: .'):
            each.pin_memory()


def test_a_data_loader_goes_on_without_it(batch):
    with pytest.warns(RuntimeWarning, match="unpinned: CUDA is unavailable"):
        pinned = pin_memory({"batch": batch})["batch"]
    assert [*map(id, pinned)] == [*map(id, batch)]

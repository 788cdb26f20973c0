"""NumPy arrays and torch tensors as operands: ordinary ones take a shortcut, and no other may."""

import numpy as np
import pytest
import tensord
import torch
from support import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_and_layout_is_read_as_it_is(scratch, name):
    base = torch.arange(1, 49).reshape(6, 8).to(getattr(torch, name))
    tensors = [base, base[1:, 2::3].t(), base[5, 7], base[:0], base[2].expand(3, 8)]
    if name != "bfloat16" and "float8" not in name:
        tensors += [tensor.numpy() for tensor in tensors] + [base.numpy()[::-1, ::-2]]
    for source in tensors:
        target = scratch.create(None, tuple(source.shape), "complex128")
        assert target.copy_(source).tolist() == source.tolist()


def test_memory_that_differs_from_its_values_is_resolved(scratch):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    records = np.array([(1, 2.5j), (3, 4.5)], [("a", "i4"), ("b", "c8")])
    for source in [
        numbers.conj(),
        numbers.conj().imag,
        torch.nn.Parameter(numbers),
        np.array([1.5, 2.5], ">f4"),
        np.array([1, 2], np.longlong),
        np.frombuffer(b"\0" + np.array([1.5, 2.5]).tobytes(), offset=1),
        records["b"],
    ]:
        assert scratch.create(None, 2, "complex128").copy_(source).tolist() == source.tolist()


def test_what_has_no_plain_memory_is_refused(scratch):
    freed, shrunk = torch.ones(2, 4), torch.ones(3, 4)[1:]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(11 * 4)
    target = scratch.create(None, (2, 4))
    for source, words in [
        (freed, "beyond its storage"),
        (shrunk, "beyond its storage"),
        (torch.ones(2, 4, device="meta"), "no data"),
        (torch.ones(2, 4).to_sparse(), "dense"),
        (torch.ones(2, 4).to_sparse_csr(), "dense"),
        (torch.nested.nested_tensor([torch.ones(4)] * 2), "dense"),
        (np.ma.masked_less(np.arange(4.0), 1), "masked"),
        (np.array(["2020"] * 4, "datetime64[Y]"), "datetime"),
    ]:
        with pytest.raises(tensord.Error, match=words):
            target.add_(source)
    assert target.version == 0


def test_slices_from_another_mapping_of_the_tensor_are_copied_first(store):
    table = store.put("table", np.ones((3, 16), np.float32))
    same = store.open("table", readonly=True).numpy()
    assert same.ctypes.data != table.data_ptr()
    table.index_add_(0, [1, 2, 0], same)
    assert (table == 2).all()

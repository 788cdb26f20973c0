"""PyTorch's DataLoader, with its batches in a store.

from tensord.data import DataLoader

for images, labels in DataLoader(dataset, batch_size=64, num_workers=4): ...
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, TypeVar

from tensord import _imports

_imports.require_torch("tensord.data")

import torch.utils.data  # noqa: E402

from tensord._batches import start_worker  # noqa: E402
from tensord._errors import WrongType  # noqa: E402
from tensord._store import Store, connect  # noqa: E402

__all__ = ["DataLoader"]

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """It takes PyTorch's arguments, and yields its batches in its order.

    Workers build large batches in `store`, whose memory is used again once nobody holds a batch.
    None means connect(). Without workers it needs no store.
    """

    def __init__(self, *args: Any, store: Store | None = None, **kwargs: Any) -> None:
        if store is not None and not isinstance(store, Store):
            raise WrongType(f"store must be a tensord.Store, not {type(store).__name__}")
        super().__init__(*args, **kwargs)
        self.store = store

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:
            return super()._get_iterator()
        # On a copy, since other libraries build new loaders from this one's attributes.
        loader = copy.copy(self)
        loader.worker_init_fn = partial(start_worker, self.store or connect(), self.worker_init_fn)
        return super(DataLoader, loader)._get_iterator()

"""What a client has pulled, and the lease that comes with it."""

import operator
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from . import _native
from ._arrays import Array, view
from ._errors import UnknownTensorError
from ._lease import Lease
from ._shards import Batch
from ._store import Snapshot, Store


class _Tensor(NamedTuple):
    address: int
    shape: list[int]
    dtype: str
    is_frozen: bool
    came_with: int


class Pulled:
    """The client's tensors, whose memory lasts until its next pull, take or close."""

    def __init__(self, client: _native.Client, lent: Mapping[str, Array]) -> None:
        self._incarnation, self._version, tensors = client.pulled(list(lent))
        self._all, self._lent = {it[0]: _Tensor(*it[1:]) for it in tensors}, lent

    def _find(self, name: str) -> _Tensor:
        if name not in self._all:
            raise UnknownTensorError(f"the server has no tensor {name!r}")
        return self._all[name]

    def tensor(self, name: str) -> tuple[int, list[int], str]:
        return self._find(name)[:3]

    def stamp(self, name: str) -> tuple[int, int]:
        return self._incarnation, self._find(name).came_with

    def is_frozen(self, name: str) -> bool:
        return self._find(name).is_frozen

    @cached_property
    def copy(self) -> Snapshot:
        arrays = {it: self._lent[it] if it in self._lent else view(self, it) for it in self._all}
        return Snapshot(Store(arrays, frozen="*")._native.snapshot(), self._version)


class RemoteLease(Lease):
    """It gathers what it is given, for one call at its end."""

    def __init__(self, batch: Batch, pulled: Pulled) -> None:
        super().__init__(batch, pulled)
        self._pulled = pulled
        self._gradients: dict[str, Array] = {}
        self._assignments: dict[str, Array] = {}
        self._increments: dict[str, int] = {}
        self._figures: dict[str, float] = {}

    def _weights(self) -> Snapshot:
        if "copy" not in vars(self._pulled):
            self._require_open()
        return self._pulled.copy

    def _set_gradient(self, name: str, array: Array, *, is_kept: bool) -> None:
        # The server may have frozen it, at its start or since.
        if not self._pulled.is_frozen(name):
            self._gradients[name] = array if is_kept else array.copy()

    def _set_assignment(self, name: str, array: Array) -> None:
        self._assignments[name] = array.copy()

    def _add_increment(self, name: str, amount: int) -> None:
        self._pulled.tensor(name)
        self._increments[name] = self._increments.get(name, 0) + operator.index(amount)

    def _set_figure(self, name: str, value: float) -> None:
        self._figures[name] = float(value)

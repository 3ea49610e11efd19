"""A batch on its way through a worker, of a pod or of a server."""

from abc import ABC, abstractmethod

from numpy.typing import ArrayLike

from ._arrays import Array, Tensors, fitted, fitted_gradient
from ._errors import InvalidError
from ._shards import Batch
from ._store import Snapshot


class Lease(ABC):
    """A batch, the weights to compute it on, and the place for what it will commit."""

    def __init__(self, batch: Batch, tensors: Tensors) -> None:
        self.batch, self._tensors, self._has_ended = batch, tensors, False

    @property
    def snapshot(self) -> Snapshot:
        """The weights. A client copies them when they are first asked for, within the lease."""
        return self._weights()

    def gradient(self, name: str, values: ArrayLike) -> None:
        """Sets a tensor's gradient of the batch's mean loss. A tensor with none sits out."""
        self._gradient(name, values, is_kept=False)

    def assign(self, name: str, values: ArrayLike) -> None:
        """Sets a tensor, such as a batch-norm statistic. The batches of a step are averaged."""
        self._require_open()
        self._set_assignment(name, fitted(self._tensors, name, values))

    def increment(self, name: str, amount: int) -> None:
        """Adds to a tensor of integers."""
        self._require_open()
        self._add_increment(name, amount)

    def figure(self, name: str, value: float) -> None:
        """Reports the batch's mean of something, such as its loss, for the run's figures."""
        self._require_open()
        self._set_figure(name, value)

    def _gradient(self, name: str, values: ArrayLike, *, is_kept: bool) -> None:
        """With `is_kept`, the caller leaves `values` as they are until the commit."""
        self._require_open()
        self._set_gradient(name, fitted_gradient(self._tensors, name, values), is_kept=is_kept)

    def _require_open(self) -> None:
        if self._has_ended:
            raise InvalidError(f"the lease of batch {self.batch.number} has ended")

    @abstractmethod
    def _weights(self) -> Snapshot: ...

    @abstractmethod
    def _set_gradient(self, name: str, array: Array, *, is_kept: bool) -> None: ...

    @abstractmethod
    def _set_assignment(self, name: str, array: Array) -> None: ...

    @abstractmethod
    def _add_increment(self, name: str, amount: int) -> None: ...

    @abstractmethod
    def _set_figure(self, name: str, value: float) -> None: ...

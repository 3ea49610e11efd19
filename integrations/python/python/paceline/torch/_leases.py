"""A `torch.nn.Module` as a worker: of a pod, or of a server."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._arrays import Array
from .._client import Client
from .._errors import InvalidError
from .._lease import Lease
from .._pod import Worker
from .._settings import Rule
from .._shards import Batch
from ._module import as_array, load, named_tensors, require_shapes, store_from

# Sets the seeds of a round's steps far apart.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def _mark(tensor: Tensor) -> tuple[int, int]:
    """What changes when a tensor is replaced or written to."""
    return tensor.data_ptr(), tensor._version


class _Replica:
    """Brings each lease's weights into a module, and hands in the buffers that it changes."""

    def __init__(self, module: Module, *, lends: bool) -> None:
        self._module, self._lends = module, lends
        # Listed again after each lease, since a module may replace a tensor.
        self._tensors = named_tensors(module)
        self.params: dict[str, Tensor] = {}
        # For each parameter, what the store and the module had when it was last copied.
        self._copied: dict[str, tuple[object, tuple[int, int]]] = {}
        self._lent: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}

    def leases(self, worker: Worker | Client) -> Iterator[Lease]:
        if isinstance(worker, Client) and not worker._has_model():
            worker.initialize(store_from(self._module, Rule("SGD", lr=0.0)).snapshot())
        for lease in worker._leases(self._lend) if isinstance(worker, Client) else worker:
            self._load(lease)
            yield lease
            self._hand_in_buffers(lease)

    def _lend(self) -> tuple[Mapping[str, Array], bool]:
        """The parameters that a client can receive in place."""
        params = self._tensors.items() if self._lends else ()
        self._lent = {
            name: it
            for name, it in params
            if isinstance(it, Parameter) and it.is_cpu and it.dtype == torch.float32
            if it.layout == torch.strided and it.is_contiguous()
        }
        marks = {name: mark for name, (_, mark) in self._copied.items()}
        are_intact = all(marks.get(name) == _mark(it) for name, it in self._lent.items())
        return {name: it.detach().numpy() for name, it in self._lent.items()}, are_intact

    def _load(self, lease: Lease) -> None:
        tensors, weights = self._tensors, lease._tensors
        self.params = {name: it for name, it in tensors.items() if isinstance(it, Parameter)}
        require_shapes(self._lent, weights)
        torch.autograd.graph.increment_version(list(self._lent.values()))

        def state(name: str) -> tuple[object, tuple[int, int]]:
            return weights.stamp(name), _mark(self.params[name])

        current = {name for name in self.params if self._copied.get(name) == state(name)}
        current.update(self._lent)
        load({name: it for name, it in tensors.items() if name not in current}, weights)
        self._copied = {name: state(name) for name in self.params}
        self._buffers = {
            name: it.clone() for name, it in tensors.items() if name not in self.params
        }

    def _hand_in_buffers(self, lease: Lease) -> None:
        self._tensors = named_tensors(self._module)
        for name, tensor in self._tensors.items():
            if name in self.params:
                continue
            if name not in self._buffers:
                raise InvalidError(f"the module has gained {name!r}, which the store lacks")
            if name.endswith("num_batches_tracked"):
                if amount := int(tensor - self._buffers[name]):
                    lease.increment(name, amount)
            elif not torch.equal(tensor, self._buffers[name]):
                lease.assign(name, as_array(name, tensor))


def leases(worker: Worker | Client, module: Module) -> Iterator[Lease]:
    """The worker's leases, for a module that no other thread uses.

    Before each, the module gets the lease's weights and buffers, and loses its gradients. After
    each, the gradients that it has and the buffers that have changed are committed. A server that
    has no model yet is given this one.
    """
    replica = _Replica(module, lends=True)
    for lease in replica.leases(worker):
        module.zero_grad()
        yield lease
        for name, param in replica.params.items():
            if param.grad is not None:
                lease._gradient(name, as_array(name, param.grad), is_kept=True)


class LocalStep:
    """One step of a round. Its `batch` has the round's number and epoch, and its own samples."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._figures: dict[str, float] = {}

    def figure(self, name: str, value: float) -> None:
        """Reports the step's mean of something, such as its loss. The round commits their mean."""
        self._figures[name] = float(value)


def local_steps(
    worker: Worker | Client, module: Module, optimizer: torch.optim.Optimizer, batch_size: int
) -> Iterator[LocalStep]:
    """As `leases`, but each lease is a round of many steps with `optimizer`, as in DiLoCo.

    The lease's samples are cut into batches of `batch_size`. Before each the module loses its
    gradients, and after each `optimizer` steps. The round then commits how far each parameter has
    moved, as the gradient for the store's own optimizer.
    """
    if operator.index(batch_size) < 1:
        raise InvalidError(f"batch_size is {batch_size}, expected at least 1")
    # A client keeps its own copy, so that frozen tensors need not be sent again.
    replica = _Replica(module, lends=False)
    for lease in replica.leases(worker):
        trained = {name: it for name, it in replica.params.items() if it.requires_grad}
        starts = {name: it.detach().to(torch.float32, copy=True) for name, it in trained.items()}
        figures: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for batch in _cut(lease.batch, batch_size):
            module.zero_grad()
            yield (step := LocalStep(batch))
            optimizer.step()
            worker.heartbeat()
            for name, value in step._figures.items():
                figures[name].append((value, len(batch.samples)))
        for name, start in starts.items():
            # One that has not moved sits out.
            if start.sub_(trained[name].detach()).any():
                lease._gradient(name, as_array(name, start), is_kept=True)
            # Some optimizers write in ways that leave no mark.
            del replica._copied[name]
        for name, values in figures.items():
            total, samples = sum(it * n for it, n in values), sum(n for _, n in values)
            lease.figure(name, total / samples)


def _cut(round: Batch, size: int) -> Iterator[Batch]:
    for step, first in enumerate(range(0, len(round.samples), size)):
        seed = (round.seed + step * _SEED_STRIDE) % 2**64
        yield Batch(round.number, round.epoch, seed, round.samples[first : first + size])

"""A `torch.nn.Module` in a store and a pod."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._arrays import Array
from .._errors import InvalidError, UnsupportedTensorError
from .._pod import Lease, Worker
from .._settings import Rule
from .._store import Snapshot, Store


def _tensors(module: Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers. A tied one has only its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _array(name: str, tensor: Tensor) -> Array:
    if tensor.dtype == torch.float64 or tensor.is_complex():
        raise UnsupportedTensorError(f"{name!r} is {tensor.dtype}, and a store holds float32")
    tensor = tensor.detach().to_dense()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def store_from(module: Module, optimizer: Rule, **settings: Any) -> Store:
    """A store with a copy of the module's parameters and buffers. `settings` are a `Store`'s.

    Buffers, and parameters that require no gradient, are frozen.
    """
    tensors = _tensors(module)
    fixed = [name for name, it in tensors.items() if not it.requires_grad]
    arrays = {name: _array(name, it) for name, it in tensors.items()}
    return Store(arrays, optimizer, frozen=fixed, **settings)


def load_snapshot(module: Module, snapshot: Snapshot) -> None:
    """Copies a snapshot into the module's parameters and buffers, all or nothing."""
    _load(_tensors(module), snapshot)


def _load(tensors: dict[str, Tensor], snapshot: Snapshot) -> None:
    arrays = {name: snapshot[name] for name in tensors}
    for name, tensor in tensors.items():
        if tensor.shape != arrays[name].shape:
            shapes = f"{tuple(tensor.shape)} in the module, and {arrays[name].shape} in the store"
            raise InvalidError(f"{name!r} has the shape {shapes}")
    with torch.no_grad():
        for name, tensor in tensors.items():
            if tensor.is_cpu and tensor.dtype != torch.bfloat16:
                # PyTorch has no read-only tensors, so NumPy copies.
                tensor.detach().numpy()[...] = arrays[name]
                torch.autograd.graph.increment_version(tensor)
            else:
                tensor.copy_(torch.from_numpy(arrays[name].copy()))


def leases(worker: Worker, module: Module) -> Iterator[Lease]:
    """The worker's leases, for a module that no other thread uses.

    Before each, the module gets the lease's weights and buffers, and loses its gradients. After
    each, the gradients that it has and the buffers that have changed are committed.
    """
    # For each parameter, what the store and the module had when it was last copied.
    copied: dict[str, object] = {}

    def stamp(lease: Lease, name: str, tensor: Tensor) -> object:
        return lease.snapshot._native.stamp(name), tensor.data_ptr(), tensor._version

    for lease in worker:
        tensors = _tensors(module)
        params = {name: it for name, it in tensors.items() if isinstance(it, Parameter)}
        current = {
            name for name, it in params.items() if copied.get(name) == stamp(lease, name, it)
        }
        _load({name: it for name, it in tensors.items() if name not in current}, lease.snapshot)
        copied = {name: stamp(lease, name, it) for name, it in params.items()}
        before = {name: it.clone() for name, it in tensors.items() if name not in params}
        module.zero_grad()
        yield lease
        # A module may have replaced a buffer, and not written to it.
        for name, tensor in _tensors(module).items():
            if name in params:
                if tensor.grad is not None:
                    lease.gradient(name, _array(name, tensor.grad))
            elif name not in before:
                raise InvalidError(f"the module has gained {name!r}, which the store lacks")
            elif name.endswith("num_batches_tracked"):
                if amount := int(tensor - before[name]):
                    lease.increment(name, amount)
            elif not torch.equal(tensor, before[name]):
                lease.assign(name, _array(name, tensor))

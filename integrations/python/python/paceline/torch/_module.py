"""A `torch.nn.Module` in a store."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._arrays import Array, Tensors, view
from .._errors import InvalidError, UnsupportedTensorError
from .._settings import Rule
from .._store import Snapshot, Store, patterns


def named_tensors(module: Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers. A tied one has only its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def as_array(name: str, tensor: Tensor) -> Array:
    if tensor.dtype == torch.float64 or tensor.is_complex():
        raise UnsupportedTensorError(f"{name!r} is {tensor.dtype}, and a store holds float32")
    tensor = tensor.detach().to_dense()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def store_from(
    module: Module, optimizer: Rule, *, frozen: Iterable[str] = (), **settings: Any
) -> Store:
    """A store with a copy of the module's parameters and buffers. `settings` are a `Store`'s.

    Buffers, and parameters that require no gradient, are frozen as well as `frozen`.
    """
    tensors = named_tensors(module)
    fixed = [name for name, it in tensors.items() if not it.requires_grad]
    arrays = {name: as_array(name, it) for name, it in tensors.items()}
    return Store(arrays, optimizer, frozen=fixed + patterns(frozen), **settings)


def load_snapshot(module: Module, snapshot: Snapshot) -> None:
    """Copies a snapshot into the module's parameters and buffers, all or nothing."""
    load(named_tensors(module), snapshot._native)


def require_shapes(tensors: dict[str, Tensor], weights: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != (shape := tuple(weights.tensor(name)[1])):
            shapes = f"{tuple(tensor.shape)} in the module, and {shape} in the store"
            raise InvalidError(f"{name!r} has the shape {shapes}")


def load(tensors: dict[str, Tensor], weights: Tensors) -> None:
    require_shapes(tensors, weights)
    arrays = {name: view(weights, name) for name in tensors}
    with torch.no_grad():
        for name, tensor in tensors.items():
            if tensor.is_cpu and tensor.dtype != torch.bfloat16:
                # PyTorch has no read-only tensors, so NumPy copies.
                tensor.detach().numpy()[...] = arrays[name]
                torch.autograd.graph.increment_version(tensor)
            else:
                tensor.copy_(torch.from_numpy(arrays[name].copy()))

"""Parameters that are spread over ranks: FSDP2's DTensors, and ZeRO's partitions."""

import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: nothing is of a class that has not been loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sharded(tensor: Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_gradient(param: Any) -> Tensor:
    """The part of a parameter's gradient that matches this rank's part of the parameter."""
    gradient = param.grad
    if is_sharded(gradient) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    return local(gradient)


def _cuts(param: Any) -> tuple[int, ...]:
    """The dimensions of its mesh along which a DTensor's values differ."""
    return tuple(dim for dim, it in enumerate(param.placements) if not it.is_replicate())


def empty_per_shard(param: Any, block: int, dtype: torch.dtype) -> Tensor:
    """A DTensor with a row for each shard, and in it a place for each `block` of the largest.

    A distributed checkpoint keeps each rank's row, and refuses to load it on other shards.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, cuts, largest = param.device_mesh, _cuts(param), list(param.shape)
    for cut in cuts:
        dim = param.placements[cut].dim
        largest[dim] = -(-largest[dim] // mesh.size(cut))
    row = torch.empty(1, -(-math.prod(largest) // block), dtype=dtype, device="cpu")
    placements = [Shard(0) if dim in cuts else Replicate() for dim in range(mesh.ndim)]
    return DTensor.from_local(row, mesh, placements).cpu()


def owning_partition() -> Any:
    """The process group of a ZeroRedundancyOptimizer that is making an optimizer now, or `None`.

    It passes only its rank's parameters, and no sign that there are others. A clip by their norm
    alone would be wrong in silence, so this looks for it among the callers.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_init_local_optimizer":
            owner: Any = frame.f_locals.get("self")
            if _is_instance(owner, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
                return owner.process_group
        frame = frame.f_back
    return None


def total_squares(params: Sequence[Any], squares: Sequence[float], partition: Any) -> float:
    """The whole model's sum of squares, from those of this rank's parts. All ranks must call it."""
    sums: dict[tuple[Any, tuple[int, ...]], float] = {}
    for param, own in zip(params, squares, strict=True):
        key = (param.device_mesh, _cuts(param)) if is_sharded(param) else (None, ())
        sums[key] = sums.get(key, 0.0) + own
    total = 0.0
    for (mesh, cuts), part in sums.items():
        for cut in cuts:
            part = _sum_over(mesh.get_group(cut), part, mesh.device_type)
        total += part
    return total if partition is None else _sum_over(partition, total, "cpu")


def _sum_over(group: Any, value: float, device: str) -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()

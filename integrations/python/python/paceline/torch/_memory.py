"""Which tensors the native module can take, and how they lie in memory."""

import numpy as np
import torch
from torch import Tensor

from .._errors import InvalidError, UnsupportedTensorError

# The native module's number for each type of float.
FLOATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def require_supported(tensor: Tensor, what: str) -> None:
    """Refuses a tensor unless its values are plain floats in the CPU's memory."""
    if not tensor.is_cpu:
        raise UnsupportedTensorError(
            f"{what} is on {tensor.device}, and paceline steps on the CPU. Offload the step, with "
            "fully_shard(model, offload_policy=CPUOffloadPolicy()) or torchao's "
            "CPUOffloadOptimizer(params, paceline.torch.AdamW), or use torch.optim"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        problem = "sparse, nested or otherwise not strided"
    elif tensor.dtype not in FLOATS:
        problem = str(tensor.dtype)
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        problem = f"a {type(tensor).__name__}"
    elif tensor.numel() and _end(tensor) > tensor.untyped_storage().nbytes():
        raise InvalidError(f"the memory of {what} has been freed")
    else:
        return
    raise UnsupportedTensorError(
        f"{what} is {problem}, expected dense float32, bfloat16 or float16; use torch.optim for it"
    )


def _end(tensor: Tensor) -> int:
    """The byte of its storage at which a tensor's last value ends."""
    last = sum((size - 1) * by for size, by in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


def span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's values in the order of memory, as a view."""
    return tensor.permute(memory_order(tensor)).view(-1)


def is_dense(tensor: Tensor) -> bool:
    """Whether its values fill one stretch of memory, in any order."""
    return tensor.permute(memory_order(tensor)).is_contiguous() and not tensor.is_neg()


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor.element_size() == 0


def lies_like(tensor: Tensor, dense: Tensor) -> bool:
    """Whether the native module can pair the values of two tensors of one shape by position."""
    strides = zip(dense.shape, dense.stride(), tensor.stride(), strict=True)
    same = all(ours == theirs or size <= 1 for size, ours, theirs in strides)
    return same and is_aligned(tensor) and not tensor.is_neg()


def repeats_values(tensor: Tensor) -> bool:
    """Whether two of its indices may name one value, as after `expand` or `unfold`."""
    reach = 0
    for dim in reversed(memory_order(tensor)):
        if tensor.size(dim) > 1 and tensor.stride(dim) <= reach:
            return tensor.numel() > 0
        reach += (tensor.size(dim) - 1) * tensor.stride(dim)
    return False


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors share a byte. Columns of one matrix do not."""
    starts = [it.data_ptr() for it in (one, other)]
    ends = [it.untyped_storage().data_ptr() + _end(it) for it in (one, other)]
    if max(starts) >= min(ends):
        return False
    bits = {2: torch.int16, 4: torch.int32}
    first, second = (it.detach().view(bits[it.element_size()]).numpy() for it in (one, other))
    return bool(np.shares_memory(first, second))

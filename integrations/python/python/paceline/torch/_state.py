"""One parameter's optimizer state, as the tensors that PyTorch expects to own.

A column has its parameter's shape and layout, and under FSDP2 its placement. The exceptions are
the scalars `step` and `mu_product`, and the scales of 8-bit moments. Blocks follow memory, so
`block_order` lists the dimensions of 8-bit moments that are not in row-major order.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidError
from ._compact import BLOCK, decode, encode
from ._memory import FLOATS, is_aligned, lies_like, memory_order
from ._sharding import empty_per_shard, is_sharded, local

State = dict[str, Any]

# By bytes an element. Most of PyTorch takes no uint16.
_DTYPES = {4: torch.float32, 2: torch.int16, 1: torch.uint8}
_MASTERS = ("master", "residual")
_SCALE = "_scale"


def conform(old: State, param: Tensor, rule: _native.Rule, label: str) -> State:
    """`old` with every column that `rule` needs, as it needs it. `old` itself is not changed."""
    weights = local(param)
    declared = rule.columns(weights.numel(), FLOATS[weights.dtype])
    columns = {name: (_DTYPES[size], first) for name, size, _, first in declared}
    state = {key: it for key, it in old.items() if key not in _MASTERS and it is not None}
    if not columns:
        return state
    # A tensor that is made in inference mode has no version.
    with torch.inference_mode(False), torch.no_grad():
        layout = torch.empty_like(weights, device="meta")
        step = state.get("step", int("momentum_buffer" in state))
        # SGD's first step is of another kind, and PyTorch knows it by the missing buffer.
        begins = next(iter(columns)) == "momentum_buffer" and "momentum_buffer" not in state
        state["step"] = _scalar(0 if begins else step)
        for name, (dtype, first) in columns.items():
            if name == "mu_product":
                state[name] = _scalar(state.get(name, 1))
            elif name in _MASTERS and name in old and old[name].dtype == dtype:
                state[name] = _relaid(_checked(old, name, layout, label), param, layout)
            elif name.endswith(_SCALE):
                if state.get(name) is None:
                    state[name] = _fill(_empty_scales(param), first)
            elif name in state:
                _conform_moment(state, name, dtype, param, layout, label)
            else:
                # PyTorch's classes round a master that passes through them, so it starts anew too.
                state[name] = _fill(torch.empty_like(param, dtype=dtype), first)
                state.pop(name + _SCALE, None)
        if layout.is_contiguous() or not any(name.endswith(_SCALE) for name in columns):
            state.pop("block_order", None)
        else:
            state["block_order"] = torch.tensor(memory_order(layout), device="cpu")
    return state


def column_memory(state: State, param: Tensor, rule: _native.Rule) -> dict[str, Tensor]:
    """This rank's values of each column of a conforming state, in the order of a step."""
    weights, memory = local(param), {}
    for name, _, elements, _ in rule.columns(weights.numel(), FLOATS[weights.dtype]):
        column = local(state[name]).detach()
        memory[name] = column.view(-1)[:elements] if name.endswith(_SCALE) else column
    return memory


def _scalar(value: Any) -> Tensor:
    fits = type(value) is Tensor and value.dtype == torch.float32 and value.numel() == 1
    if fits and _is_ordinary(value) and is_aligned(value):
        return value
    return torch.tensor(float(value), dtype=torch.float32, device="cpu")


def _is_ordinary(tensor: Tensor) -> bool:
    strided = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_inference()
    return strided and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _fill(column: Tensor, bits: int) -> Tensor:
    values = local(column)
    signed = bits - (1 << 16) if values.dtype == torch.int16 and bits >> 15 else bits
    (values.view(torch.int32) if values.is_floating_point() else values).fill_(signed)
    return column


def _empty_scales(param: Tensor) -> Tensor:
    if is_sharded(param):
        return empty_per_shard(param, BLOCK, torch.uint8).zero_()
    return torch.empty(-(-param.numel() // BLOCK), dtype=torch.uint8, device="cpu")


def _checked(state: State, name: str, layout: Tensor, label: str) -> Tensor:
    column = state[name]
    if not isinstance(column, Tensor):
        problem = f"is a {type(column).__name__}, expected a tensor"
    elif local(column).shape != layout.shape:
        problem = f"has the shape {tuple(local(column).shape)}, expected {tuple(layout.shape)}"
    elif not (column.is_floating_point() or column.dtype in _DTYPES.values()):
        problem = f"is {column.dtype}, expected floats or compact moments"
    elif column.numel() and local(column).numel() and not local(column).data_ptr():
        problem = "has no memory"
    else:
        return column
    raise InvalidError(f"the state {name!r} of {label} {problem}")


def _relaid(column: Tensor, param: Tensor, layout: Tensor) -> Tensor:
    values = local(column)
    if _is_ordinary(values) and lies_like(values, layout):
        return column
    moved = torch.empty_like(param, dtype=column.dtype)
    local(moved).copy_(values)
    return moved


def _conform_moment(
    state: State, name: str, dtype: torch.dtype, param: Tensor, layout: Tensor, label: str
) -> None:
    column, scales = _checked(state, name, layout, label), None
    order = [int(dim) for dim in state.get("block_order", range(layout.dim()))]
    if column.dtype == torch.uint8:
        scales, wanted = state.get(name + _SCALE), _empty_scales(param)
        if getattr(scales, "dtype", None) != torch.uint8 or scales is None:
            raise InvalidError(f"the state {name!r} of {label} has 8 bits, and no scales")
        if scales.shape != wanted.shape or local(scales).shape != local(wanted).shape:
            raise InvalidError(
                f"the 8-bit state {name!r} of {label} was made for other shards. To reshard it, "
                "set the group's 'moments' to '16bit' or 'f32' before saving"
            )
        if not (_is_ordinary(local(scales)) and local(scales).is_contiguous()):
            state[name + _SCALE] = wanted.copy_(scales)
    if column.dtype == dtype and (scales is None or layout.permute(order).is_contiguous()):
        state[name] = _relaid(column, param, layout)
        return
    old_scales = None if scales is None else local(scales).cpu().flatten()
    values = decode(name, local(column).cpu(), old_scales, order)
    state[name], new_scales = torch.empty_like(param, dtype=dtype), None
    state.pop(name + _SCALE, None)
    if dtype == torch.uint8:
        state[name + _SCALE] = _empty_scales(param)
        new_scales = local(state[name + _SCALE]).view(-1)[: -(-layout.numel() // BLOCK)]
    encode(name, values, local(state[name]), new_scales)

"""Moments from one format to another. docs/formats.md defines the codes."""

import torch
from torch import Tensor

from .. import _native
from ._memory import flat, span
from ._threads import ALONE

# The values that share a scale, in 8 bits.
BLOCK = 128
_SQUARES = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"}


def decode(name: str, codes: Tensor, scales: Tensor | None, order: list[int]) -> Tensor:
    """A moment as float32. Its 8-bit blocks run through the dimensions in `order`."""
    if codes.is_floating_point():
        return codes.float()
    wide, is_square = codes.int(), name in _SQUARES
    if scales is None:
        return ((wide & 0xFFFF) << (15 if is_square else 16)).view(torch.float32)
    ordered = wide.permute(order)
    bases = (scales.int() << 23).repeat_interleave(BLOCK)[: wide.numel()].view(ordered.shape)
    magnitudes = ordered if is_square else ordered & 0x7F
    values = ((magnitudes << 20) + bases).view(torch.float32).masked_fill(magnitudes == 0, 0)
    values = values if is_square else torch.where(ordered > 0x7F, -values, values)
    return values.permute([order.index(dim) for dim in range(len(order))])


def encode(name: str, values: Tensor, codes: Tensor, scales: Tensor | None) -> None:
    """Writes a moment into the dense tensor `codes`, and into `scales` if it has 8 bits."""
    if codes.is_floating_point():
        codes.copy_(values)
        return
    # The library's own rounding does it: a first step of SGD leaves the gradient as the moment,
    # and one of Adagrad leaves its square.
    gradient = flat(torch.empty_like(codes, dtype=torch.float32).copy_(values))
    rule, gradient = ("Adagrad", gradient.sqrt_()) if name in _SQUARES else ("SGD", gradient)
    settings = {"lr": 0, "momentum": 0.5, "moments": "16bit" if scales is None else "8bit"}
    weights, step = torch.zeros_like(gradient), gradient.new_zeros(())
    columns = [span(it.zero_()) for it in (codes, scales) if it is not None]
    param = _native.Param(name, span(weights), 0, columns, step.data_ptr())
    entry = param, _native.Rule(rule, settings), gradient.data_ptr(), 0
    _native.run_step([entry], ALONE, None, False, None)

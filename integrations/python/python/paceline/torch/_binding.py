"""What an optimizer remembers of one parameter between steps, so that a step checks little."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidError
from ._memory import (
    FLOATS,
    is_aligned,
    is_dense,
    lies_like,
    overlap,
    repeats_values,
    require_supported,
    span,
)
from ._sharding import is_sharded, local
from ._state import State, column_memory, conform


class Binding:
    """A parameter, its state, and their addresses in the native module.

    It holds every tensor that it has given the address of. It is good for as long as `matches`.
    """

    def __init__(
        self, param: Tensor, state: State, rule: _native.Rule, label: str, others: Iterable[Tensor]
    ) -> None:
        """Brings `state` into the form that `rule` needs. `others` are the step's parameters."""
        weights = local(param)
        require_supported(weights, label)
        if not (is_dense(weights) and is_aligned(weights)):
            _require_alone(param, label, others)
        conformed = conform(state, param, rule, label)
        self.param, self.label, self.is_sharded = param, label, is_sharded(param)
        with torch.inference_mode(False), torch.no_grad():
            if is_dense(weights) and not is_aligned(weights) and not self.is_sharded:
                param.data = param.data.clone()
            self.weights = local(param).detach()
            # Weights with gaps between them are stepped in a copy.
            self.is_staged = not (is_dense(self.weights) and is_aligned(self.weights))
            self.stepped = torch.empty_like(self.weights) if self.is_staged else self.weights
            self._columns = column_memory(conformed, param, rule)
            unsaved = torch.zeros((), dtype=torch.float32, device="cpu")
            self._step = conformed["step"].detach() if self._columns else unsaved
        state.clear()
        state.update(conformed)

        self.size = self.weights.numel()
        columns = [span(column) for column in self._columns.values()]
        self._float, step = FLOATS[self.weights.dtype], self._step.data_ptr()
        self.native = _native.Param(label, span(self.stepped), self._float, columns, step)
        self._layout = rule.layout()
        self._address, self._dtype = self.weights.data_ptr(), self.weights.dtype
        self._shape, self._strides = self.weights.shape, self.weights.stride()
        self._stepped_strides = self.stepped.stride()
        self._watched = [
            (name, state[name], state[name]._version, held, held.data_ptr(), state[name].data_ptr())
            for name, held in [*self._columns.items(), ("step", self._step)]
            if self._columns
        ]

    def matches(self, state: State, layout: str) -> bool:
        """Whether nothing has been moved, replaced or written since this was made."""
        weights = local(self.param) if self.is_sharded else self.param
        if (
            layout != self._layout
            or weights.data_ptr() != self._address
            or weights.dtype is not self._dtype
            or weights.shape != self._shape
            or weights.stride() != self._strides
        ):
            return False
        for name, column, version, held, held_address, address in self._watched:
            current: Any = state.get(name)
            if (
                current is not column
                or column._version != version
                or column.data_ptr() != address
                or (self.is_sharded and held.data_ptr() != held_address)
            ):
                return False
        return True

    def readable(self, gradient: Tensor) -> tuple[Tensor, int, int]:
        """`gradient` or a copy, laid out as the stepped weights; its address; and its type."""
        if (
            type(gradient) is Tensor
            and gradient.is_cpu
            and gradient.dtype is self._dtype
            and gradient.layout is torch.strided
            and gradient.shape == self._shape
            and gradient.stride() == self._stepped_strides
            and not (address := gradient.data_ptr()) & 3
            and not gradient.is_neg()
            # A freed storage has the address 0, which an offset hides.
            and (not gradient.storage_offset() or gradient.untyped_storage().nbytes())
        ):
            return gradient, address, self._float
        what = f"the gradient of {self.label}"
        require_supported(gradient, what)
        if gradient.shape != self._shape:
            shapes = f"{tuple(gradient.shape)}, expected {tuple(self._shape)}"
            raise InvalidError(f"{what} has the shape {shapes}")
        if not lies_like(gradient, self.stepped):
            copy = torch.empty_like(self.stepped, dtype=gradient.dtype)
            gradient = copy.copy_(gradient.detach())
        return gradient, gradient.data_ptr(), FLOATS[gradient.dtype]


def _require_alone(param: Tensor, label: str, others: Iterable[Tensor]) -> None:
    """The native module refuses overlaps in what it is given, and cannot see through a copy."""
    weights = local(param)
    if repeats_values(weights):
        raise InvalidError(f"the values of {label} overlap in memory")
    for other in others:
        if other is not param:
            require_supported(local(other), "a parameter")
            if overlap(weights, local(other)):
                raise InvalidError(f"{label} and another parameter overlap in memory")

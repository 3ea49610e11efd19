"""The optimizers. Each derives from PyTorch's, for its arguments, defaults and their checks."""

import inspect
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .. import _native
from ._optimizer import Optimizer
from ._state import conform

Class = TypeVar("Class", bound=type[Optimizer])


def _with_signature(cls: Class) -> Class:
    """Shows `help` and `inspect` the arguments of PyTorch's class, followed by ours."""
    theirs, ours = (inspect.signature(base) for base in reversed(cls.__bases__))
    added = [it for it in ours.parameters.values() if it.kind is it.KEYWORD_ONLY]

    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        Optimizer.__init__(self, *args, **kwargs)

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = theirs.replace(parameters=[first, *theirs.parameters.values(), *added])
    vars(__init__)["__signature__"] = signature
    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


@_with_signature
class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with the additions of `Optimizer`."""

    _rule = "SGD"


@_with_signature
class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with the additions of `Optimizer`."""

    _rule = "Adam"


@_with_signature
class AdamW(Optimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the additions of `Optimizer`."""

    _rule = "AdamW"


@_with_signature
class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, with the additions of `Optimizer`."""

    _rule = "NAdam"


@_with_signature
class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, with the additions of `Optimizer`."""

    _rule = "RAdam"


@_with_signature
class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with the additions of `Optimizer`."""

    _rule = "RMSprop"


@_with_signature
class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with the additions of `Optimizer`."""

    _rule = "Adagrad"

    def share_memory(self) -> None:
        """Makes the sums now, in shared memory, for processes that step one model at once."""
        for group, param, label in self._labelled():
            if param.requires_grad:
                rule = _native.Rule(self._rule, group)
                self.state[param] = conform(self.state[param], param, rule, label)
                for name, column in self.state[param].items():
                    if name != "step":
                        column.share_memory_()


class _LionSettings(torch.optim.Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)


@_with_signature
class Lion(Optimizer, _LionSettings):
    """Lion (Chen and others, 2023), with the additions of `Optimizer`. Its decay is decoupled."""

    _rule = "Lion"

"""How a store is trained."""

from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._errors import InvalidError


class Rule:
    """An update rule by its name in `torch.optim`, with PyTorch's settings and defaults.

    `Rule("AdamW", lr=1e-3, betas=(0.9, 0.95), moments="16bit")`, say.
    """

    def __init__(self, name: str, lr: float, **settings: Any) -> None:
        self._name, self._settings = name, {"lr": lr, **settings}
        self._native = _native.Rule(name, self._settings)
        if unknown := settings.keys() - self._native.keys:
            raise InvalidError(f"{name} has no setting {', '.join(sorted(unknown))}")
        self._native.check()

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self._settings.items())
        return f"Rule({self._name!r}, {settings})"


@dataclass(frozen=True)
class Schedule:
    """A factor on the rate. It rises to 1 over `warmup_steps`, and reaches `floor` at `steps`."""

    curve: Literal["constant", "cosine", "linear"]
    steps: int = 0
    floor: float = 0.0
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        if self.curve == "constant" and (self.steps or self.floor):
            raise InvalidError("a constant schedule has a warm-up, and no steps or floor")

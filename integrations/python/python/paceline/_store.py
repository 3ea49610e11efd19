"""Weights that threads share."""

import time
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array, dense, fitted_push, span, spans, view
from ._errors import InvalidError, WaitTimeoutError
from ._settings import Rule, Schedule

StrPath = str | PathLike[str]

# The longest that a wait stays in the native module, where Ctrl-C cannot reach it.
SLICE_SECONDS = 0.05


class Receipt(NamedTuple):
    """The version that a push made, and the norm of its gradients before clipping."""

    version: int
    grad_norm: float


class Snapshot(Mapping[str, Array]):
    """One version of every tensor, by name. Each array is read-only, and keeps it alive."""

    def __init__(self, native: _native.Snapshot, version: int | None = None) -> None:
        self._native, self._version = native, native.version() if version is None else version

    @property
    def version(self) -> int:
        return self._version

    def __getitem__(self, name: str) -> Array:
        return view(self._native, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.names())

    def __len__(self) -> int:
        return len(self._native.names())

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} tensors at version {self.version}>"

    def export(
        self,
        path: StrPath,
        *,
        precision: Literal["f32", "bf16", "f16"] | None = None,
        like: StrPath | None = None,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        """Writes the weights alone, as safetensors.

        `like` is a model whose types and files to keep. `ties` maps a second name to a tensor.
        """
        _native.export(self._native, path, precision, like, list((ties or {}).items()))


class Store:
    """Named tensors with their optimizer. Any threads can read and push at once.

    `source` is arrays by name, which are copied, or the path of a checkpoint or of anyone's
    safetensors model. A checkpoint's settings continue, except for those given here, or unless
    `new_stage` keeps only its weights. The keys of `groups`, and `frozen`, are names or patterns
    in which `*` stands for any text. Integer and boolean tensors are always frozen.
    """

    def __init__(
        self,
        source: Mapping[str, ArrayLike] | StrPath,
        optimizer: Rule | None = None,
        *,
        groups: Mapping[str, Rule] | None = None,
        frozen: Iterable[str] = (),
        max_grad_norm: float | None = None,
        schedule: Schedule | None = None,
        threads: int = 1,
        new_stage: bool = False,
    ) -> None:
        if isinstance(source, Mapping):
            builder = _native.StoreBuilder(None)
            for name, values in source.items():
                array = dense(name, values)
                builder.tensor(name, array.shape, array.dtype.name, span(array))
        else:
            builder = _native.StoreBuilder(source)
        if new_stage:
            builder.new_stage()
        if optimizer is not None:
            builder.optimizer(_native_rule(optimizer))
        for pattern, rule in (groups or {}).items():
            builder.group(pattern, _native_rule(rule))
        for pattern in patterns(frozen):
            builder.freeze(pattern)
        if max_grad_norm is not None:
            builder.clip(max_grad_norm)
        if schedule is not None:
            builder.schedule(schedule.curve, schedule.steps, schedule.floor, schedule.warmup_steps)
        self._native = builder.build(threads)

    def snapshot(self) -> Snapshot:
        """The current version. It waits for nobody, and copies nothing."""
        return Snapshot(self._native.snapshot())

    @property
    def version(self) -> int:
        return self._native.snapshot().version()

    @property
    def learning_rate(self) -> float:
        """The default group's rate, before the schedule. Others keep their proportion to it."""
        return self._native.learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._native.set_learning_rate(rate)

    def push(
        self,
        gradients: Mapping[str, ArrayLike] | None = None,
        *,
        assign: Mapping[str, ArrayLike] | None = None,
        keys: Iterable[tuple[int, int]] = (),
        computed_on: Snapshot | None = None,
        max_staleness: int | None = None,
    ) -> Receipt | None:
        """Steps the tensors in `gradients` and sets those in `assign`, all or nothing.

        A key is a source and a number. If an earlier push had these `keys`, this one gives `None`.
        """
        stepped, assigned = fitted_push(self._native.snapshot(), gradients, assign)
        receipt = self._native.push(
            spans(stepped),
            spans(assigned),
            list(keys),
            None if computed_on is None else computed_on._native,
            max_staleness,
        )
        return None if receipt is None else Receipt(*receipt)

    def wait_newer(self, snapshot: Snapshot, timeout: float) -> Snapshot:
        """Waits up to `timeout` seconds for the store to move on from `snapshot`."""
        if not timeout >= 0:
            raise InvalidError(f"timeout is {timeout}, expected seconds from 0 up")
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0.0)
            try:
                return Snapshot(self._native.wait_newer(snapshot._native, min(left, SLICE_SECONDS)))
            except WaitTimeoutError:
                if left <= SLICE_SECONDS:
                    message = f"no version came after {snapshot.version} within {timeout} s"
                    raise WaitTimeoutError(message) from None

    def save(self, path: StrPath) -> None:
        """Saves one version whole, with its moments and settings. `Store(path)` continues it."""
        self._native.save(path)


def _native_rule(rule: object) -> _native.Rule:
    if not isinstance(rule, Rule):
        raise TypeError(f"a store's optimizer is a paceline.Rule, not {type(rule).__name__}")
    return rule._native


def patterns(given: Iterable[str]) -> list[str]:
    """A single pattern stands for itself, and not for its letters."""
    return [given] if isinstance(given, str) else list(given)

"""What all the optimizers share."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT

from .. import _native
from .._errors import InvalidError, NonFiniteError
from ._binding import Binding
from ._hooks import with_hooks
from ._memory import FLOATS, is_aligned, require_supported
from ._sharding import local, local_gradient, owning_partition, total_squares
from ._state import State, conform
from ._threads import ALONE, threads_for

Group = dict[str, Any]
Loss = TypeVar("Loss")


class _Uncast:
    """Carries a parameter's state past `load_state_dict`, which would cast it to the parameter's
    type.
    """

    def __init__(self, state: State) -> None:
        self.state = state


class Optimizer(torch.optim.Optimizer):
    """The base of paceline's optimizers. Each takes PyTorch's arguments, and these:

    Args:
        max_grad_norm: Clips all gradients together to this norm, within the step.
        moments: `"f32"`, `"16bit"` or `"8bit"`. Like `lr`, it is a setting of each group.
        nonfinite: Whether a step that meets a NaN or an infinity is skipped or raises. The default
            is `"skip"` with `max_grad_norm`, and otherwise no check, as in PyTorch.

    Attributes:
        grad_norm: The last step's norm before clipping, NaN if that step was refused, and `None`
            if there is neither a clip nor a check.
        skipped_steps: How many steps have been skipped.
    """

    _rule: ClassVar[str]

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        max_grad_norm: float | None = None,
        moments: Literal["f32", "16bit", "8bit"] = "f32",
        nonfinite: Literal["skip", "raise"] | None = None,
        **kwargs: Any,
    ) -> None:
        self.max_grad_norm, self.nonfinite = max_grad_norm, nonfinite
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self._bindings: dict[int, Binding] = {}
        self._partition = owning_partition()
        # A step of no tensors checks the limit.
        _native.run_step([], ALONE, max_grad_norm, self._is_guarded(), None)
        super().__init__(params, *args, **kwargs)
        self.defaults["moments"] = moments
        for group in self.param_groups:
            group.setdefault("moments", moments)
            self._check(group)
        # Adagrad has made state for every parameter, and `fused=True` has told GradScaler to leave
        # the gradients scaled.
        self.state.clear()
        self._step_supports_amp_scaling = False

    def _is_guarded(self) -> bool:
        if self.nonfinite not in (None, "skip", "raise"):
            raise InvalidError(f"nonfinite is {self.nonfinite!r}, expected 'skip' or 'raise'")
        return self.max_grad_norm is not None or self.nonfinite is not None

    def _check(self, group: Group) -> None:
        _native.Rule(self._rule, group).check()
        if group.get("differentiable"):
            raise InvalidError("autograd cannot see into this step; use torch.optim for that")
        for name in "max_grad_norm", "nonfinite":
            if group.get(name, getattr(self, name)) != getattr(self, name):
                raise InvalidError(f"{name} spans all groups; give it to the optimizer itself")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except InvalidError:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @with_hooks
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Steps every parameter that has a gradient. The gradients themselves are not changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._step_uncompiled()
        else:
            self._step()
        return loss

    @torch._disable_dynamo
    def _step_uncompiled(self) -> None:
        self._step()

    def _step(self) -> None:
        # The parameters that this step gives their first state.
        fresh: list[Tensor] = []
        try:
            self._step_natively(fresh)
        except BaseException as error:
            for param in fresh:
                # Ctrl-C can come after the step has been taken.
                if not self.state.get(param, {}).get("step"):
                    self.state.pop(param, None)
                    self._bindings.pop(id(param), None)
            if not isinstance(error, NonFiniteError):
                raise
            self.grad_norm = math.nan
            if self.nonfinite == "raise":
                raise
            self.skipped_steps += 1
            if self.skipped_steps == 1:
                message = f"skipped a step: {error}. `skipped_steps` counts any more"
                warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _step_natively(self, fresh: list[Tensor]) -> None:
        entries, params, staged = [], [], []
        # Each gradient, so that a copy lasts until the step is over.
        gradients = []
        size, spans_ranks, stateless = 0, self._partition is not None, State()
        binding_of, state_of = self._bindings.get, self.state.get
        for number, group in enumerate(self.param_groups):
            rule = _native.Rule(self._rule, group)
            layout = rule.layout()
            for index, param in enumerate(group["params"]):
                gradient = param.grad
                if gradient is None:
                    continue
                binding = binding_of(id(param))
                if binding is None or not binding.matches(state_of(param, stateless), layout):
                    binding = self._bind(param, rule, _label(group, number, index), fresh)
                if binding.is_sharded:
                    spans_ranks, gradient = True, local_gradient(param)
                if binding.is_staged:
                    binding.stepped.copy_(binding.weights)
                    staged.append(binding)
                gradient, address, float_number = binding.readable(gradient)
                entries.append((binding.native, rule, address, float_number))
                params.append(param)
                gradients.append(gradient)
                size += binding.size
        if len(set(map(id, params))) < len(params):
            raise InvalidError("a parameter is listed twice, so its weights overlap in memory")

        threads, guarded, squares = threads_for(size), self._is_guarded(), None
        if guarded and spans_ranks:
            squares = total_squares(params, _native.measure(entries, threads), self._partition)
        try:
            norm = _native.run_step(entries, threads, self.max_grad_norm, guarded, squares)
        except NonFiniteError as error:
            if squares is not None and math.isfinite(squares):
                raise InvalidError(f"{error}. Other ranks may have taken this step") from None
            raise
        finally:
            # A refused step leaves the copies as they were.
            for binding in staged:
                binding.weights.copy_(binding.stepped)
        self.grad_norm = norm if guarded else None
        increment_version(params + [local(it) for it in params] if spans_ranks else params)

    def _bind(self, param: Tensor, rule: _native.Rule, label: str, fresh: list[Tensor]) -> Binding:
        state = self.state.get(param, {})
        if not state:
            fresh.append(param)
        stepped = (it for _, it, _ in self._labelled() if it.grad is not None)
        binding = self._bindings[id(param)] = Binding(param, state, rule, label, stepped)
        if state:
            self.state[param] = state
        return binding

    def _labelled(self) -> Iterator[tuple[Group, Tensor, str]]:
        for number, group in enumerate(self.param_groups):
            for index, param in enumerate(group["params"]):
                yield group, param, _label(group, number, index)

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. The moments have the format that their group asks for now."""
        for group, param, label in self._labelled():
            state = self.state.get(param)
            if state and local(param).is_cpu and param.dtype in FLOATS:
                conformed = conform(state, param, _native.Rule(self._rule, group), label)
                state.clear()
                state.update(conformed)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, except that the state is copied, and keeps its precision.

        The saved `moments` setting is restored like any other. State from PyTorch's class has
        none, and is converted to the format of this optimizer.
        """
        with self.register_load_state_dict_pre_hook(Optimizer._conform_saved):
            super().load_state_dict(state_dict)
        # The run that was saved had moved these, and PyTorch's bits can depend on an address.
        for group, param, label in self._labelled():
            if self.state.get(param) and not is_aligned(local(param)):
                self._bind(param, _native.Rule(self._rule, group), label, [])

    def _conform_saved(self: Any, saved: dict[str, Any]) -> dict[str, Any]:
        ours, theirs = self.param_groups, saved["param_groups"]
        if [len(it["params"]) for it in ours] != [len(it["params"]) for it in theirs]:
            return saved  # for PyTorch to refuse
        groups, states = [], dict(saved["state"])
        for number, (current, group) in enumerate(zip(ours, theirs, strict=True)):
            groups.append({"moments": current["moments"], **group})
            rule = _native.Rule(self._rule, groups[-1])
            rule.check()
            for index, (param, key) in enumerate(
                zip(current["params"], group["params"], strict=True)
            ):
                if saved["state"].get(key):
                    label = _label(current, number, index)
                    require_supported(local(param), label)
                    copied = {name: _copy(it) for name, it in saved["state"][key].items()}
                    states[key] = _Uncast(conform(copied, param, rule, label))
        return {**saved, "state": states, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        names = "max_grad_norm", "nonfinite", "grad_norm", "skipped_steps"
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, _Uncast):
                state["state"][key] = value.state
        super().__setstate__(state)
        self._bindings = {}
        self._partition = getattr(self, "_partition", None)


def _label(group: Group, number: int, index: int) -> str:
    names = group.get("param_names")
    return f'"{names[index]}"' if names else f"parameter {index} of group {number}"


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value

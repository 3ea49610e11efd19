"""PyTorch's wrapper around `step`, at no cost when nothing observes the step.

It runs the hooks and tells the profiler, which takes a third as long as a small model's whole step.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = TypeVar("Step", bound=Callable[..., Any])


def with_hooks(step: Step) -> Step:
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        # PyTorch has wrapped the `step` of a subclass that overrides it.
        if is_observed and type(self).step.__code__ is not hooked.__code__:
            return hooked(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    vars(wrapper)["hooked"] = True  # so that PyTorch adds no wrapper of its own
    return cast(Step, wrapper)

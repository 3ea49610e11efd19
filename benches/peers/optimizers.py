"""The peers of the step, each set up as its own expert would. Every one clips to a global norm of 1.

An argument is the sizes of a model's tensors, with commas between.
"""

import os
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], object]


def random(sizes: str) -> list[Tensor]:
    return [torch.rand(int(size)).sub_(0.5) for size in sizes.split(",")]


def flat(sizes: str) -> str:
    """One tensor for the whole model, as ZeRO keeps it. No peer is slower so."""
    return str(sum(map(int, sizes.split(","))))


def parameters(sizes: str) -> tuple[list[torch.nn.Parameter], list[Tensor]]:
    weights, gradients = list(map(torch.nn.Parameter, random(sizes))), random(sizes)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return weights, gradients


def fastest(*ways: Callable[[], Any]) -> Callable[[], Any]:
    return min(ways, key=lambda way: min(timeit.repeat(way, number=1, repeat=4)))


def norm_of(gradients: list[Tensor]) -> Callable[[], Tensor]:
    """BLAS sums squares faster than `clip_grad_norm_` does, unless the tensors are small."""
    return fastest(
        lambda: torch.stack([torch.dot(it, it) for it in gradients]).sum().sqrt(),
        lambda: torch.stack(torch._foreach_norm(gradients)).norm(),
    )


def clipped(gradients: list[Tensor], step: Work) -> Work:
    """For a step that cannot scale gradients itself. A real run's clip bites at every step."""
    norm = norm_of(gradients)
    return lambda: (torch._foreach_mul_(gradients, 1 / (norm().item() + 1e-6)), step())


def fused_kernel(weights: list[Tensor], gradients: list[Tensor], amsgrad: bool = False) -> Work:
    """The kernel under AdamW(fused=True), which clips and guards, with no optimizer around it."""
    first, second, largest = ([torch.zeros_like(it) for it in weights] for _ in range(3))
    steps, norm = [torch.tensor(1000.0)] * len(weights), norm_of(gradients)
    state = first, second, largest if amsgrad else [], steps
    settings: dict[str, Any] = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
    settings.update(weight_decay=0.01, amsgrad=amsgrad, maximize=False)

    def step() -> None:
        scale = norm()
        if scale.isfinite():
            torch._fused_adamw_(weights, gradients, *state, **settings, grad_scale=scale)

    return step


def fused(sizes: str) -> Work:
    return fused_kernel(random(sizes), random(sizes))


def fused_with_master(sizes: str) -> Work:
    """Casts into buffers that exist already, so that no allocation counts against it."""
    masters, gradients = random(sizes), random(sizes)
    weights, half_gradients = ([it.bfloat16() for it in each] for each in (masters, gradients))
    step = fused_kernel(masters, gradients)
    copy = torch._foreach_copy_
    return lambda: (copy(gradients, half_gradients), step(), copy(weights, masters))


def deepspeed(sizes: str) -> Work:
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    weights, gradients = parameters(flat(sizes))
    return clipped(gradients, DeepSpeedCPUAdam(weights, lr=1e-3, weight_decay=0.01).step)


def bitsandbytes(sizes: str) -> Work:
    from bitsandbytes.optim import AdamW8bit

    weights, gradients = parameters(sizes)
    return clipped(gradients, AdamW8bit(weights).step)


def torchao(sizes: str) -> Work:
    from torchao.optim import AdamW8bit

    weights, gradients = parameters(flat(sizes))
    return clipped(gradients, AdamW8bit(weights).step)


def eager_lion(weights: list[torch.nn.Parameter], gradients: list[Tensor]) -> Work:
    """PyTorch has no Lion. This is its formula with no temporary tensor."""
    means, signs = ([torch.zeros_like(it) for it in gradients] for _ in range(2))

    def step() -> None:
        for weight, gradient, mean, sign in zip(weights, gradients, means, signs, strict=True):
            weight.data.add_(torch.lerp(mean, gradient, 0.1, out=sign).sign_(), alpha=-1e-4)
            mean.lerp_(gradient, 0.01)

    return step


def eager(argument: str) -> Work:
    """A rule by its name, then a semicolon and the sizes."""
    name, sizes = argument.split(";")
    if name == "AMSGrad":
        return fused_kernel(random(sizes), random(sizes), amsgrad=True)
    weights, gradients = parameters(sizes)
    if name == "Lion":
        return clipped(gradients, eager_lion(weights, gradients))
    settings = {"centered": True, "momentum": 0.9} if " " in name else {}
    optimizer = getattr(torch.optim, "RMSprop" if settings else name)(weights, 1e-3, **settings)
    optimizer.step()
    for state in optimizer.state.values():
        state["step"].fill_(1000)  # RAdam's first steps are of another kind

    def step(foreach: bool) -> Work:
        return lambda: (optimizer.param_groups[0].update(foreach=foreach), optimizer.step())

    return clipped(gradients, fastest(step(False), step(True)))


def formula(
    name: str, w: Tensor, g: Tensor, scale: Tensor, m: Tensor, v: Tensor, x: Tensor
) -> None:
    """Each rule at a late step, where its coefficients no longer change."""
    g = g.float() * scale
    if name == "Lion":
        w.sub_(1e-4 * m.lerp(g, 0.1).sign())
        m.lerp_(g, 0.01)
        return
    v.lerp_(g * g, 0.01)
    if name == "RMSprop":
        w.sub_(1e-3 * g / (v.sqrt() + 1e-8))
        return
    m.lerp_(g, 0.1)
    if name.startswith("centered"):
        w.sub_(1e-3 * x.mul_(0.9).add_(g / ((v - m * m).abs().sqrt() + 1e-8)))
        return
    square = x.clamp_(min=v) if name == "AMSGrad" else v
    w.mul_(0.99999).sub_(1e-3 * (m.lerp(g, 0.1) if name == "NAdam" else m) / (square.sqrt() + 1e-8))


def compiled(argument: str, half: bool = False) -> Work:
    """One kernel for the whole model and its clip: better than compiling an optimizer's `step`."""
    name, sizes = argument.split(";")
    (w,), (g,) = random(flat(sizes)), random(flat(sizes))
    m, v, x = (torch.zeros_like(w) for _ in range(3))
    g, copy = (g.bfloat16(), w.bfloat16()) if half else (g, None)

    def update(scale: Tensor) -> None:
        formula(name, w, g, scale, m, v, x)
        if copy is not None:
            copy.copy_(w)

    torch.compiler.reset()
    kernel = torch.compile(update, dynamic=False)
    squares = torch.compile(lambda: g.float().square().sum().sqrt(), dynamic=False)
    norm = squares if half else norm_of([g])
    return lambda: kernel(1 / norm())


def compiled_with_master(sizes: str) -> Work:
    return compiled(f"AdamW;{sizes}", half=True)


os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
PEERS: list[Callable[[str], Work]] = [fused, fused_with_master, deepspeed, bitsandbytes, torchao]
PEERS += [eager, compiled, compiled_with_master]

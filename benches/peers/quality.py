"""Checks what the step does to real training, through the C library.

Usage: quality.py LIBRARY [fashion] [language] [distilgpt2]. With no names, all three run.
"""

import ctypes
import os
import statistics
import sys
from collections.abc import Callable, Iterable
from ctypes import c_double, c_int32, c_size_t, c_void_p
from pydoc_data.topics import topics

import torch
from peers import fashion_mnist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

# From paceline.h.
F32, BF16, ADAMW, GLOBAL_NORM, MOMENT_BITS = 1, 2, 13, 21, 108

# The bits of the moments, and the type of the weights.
FORMATS = {
    "f32": (32, torch.float32),
    "16-bit moments": (16, torch.float32),
    "8-bit moments": (8, torch.float32),
    "bf16 weights, 16-bit moments": (16, torch.bfloat16),
}
SEEDS = range(3)


class Field(ctypes.Structure):
    _fields_ = (("key", c_int32), ("value", c_double))


class AdamW:
    """paceline's AdamW with a global clip of 1. The model computes in f32 whatever it steps."""

    def __init__(self, parameters: Iterable[Tensor], bits: int, dtype: torch.dtype) -> None:
        self.native, self.state = ctypes.CDLL(sys.argv[1]), c_void_p()
        self.parameters = list(parameters)
        # A copy also aligns what is mapped from a file.
        self.weights = [it.detach().to(dtype, copy=True) for it in self.parameters]
        self.check(self.native.paceline_model_state_new(ctypes.byref(self.state)))
        fields = ctypes.byref(Field(MOMENT_BITS, bits))
        self.call("add_group", ADAMW, c_double(0), fields, c_size_t(1), None)
        self.call("set_clip", GLOBAL_NORM, c_double(1))
        precision = F32 if dtype == torch.float32 else BF16
        self.precisions = (c_int32 * len(self.weights))(*[precision] * len(self.weights))
        for at, it in enumerate(self.weights):
            size = c_size_t(it.numel())
            self.call("add_tensor", str(at).encode(), precision, size, c_size_t(0), None)

    def check(self, status: int) -> None:
        self.native.paceline_last_error.restype = ctypes.c_char_p
        if status:
            raise RuntimeError(self.native.paceline_last_error())

    def call(self, name: str, *arguments: object) -> None:
        self.check(getattr(self.native, f"paceline_model_state_{name}")(self.state, *arguments))

    def step(self, rate: float, gradients: Iterable[Tensor]) -> None:
        gradients = [it.contiguous() for it in gradients]
        words = c_size_t * len(gradients)
        weights, values = (words(*map(Tensor.data_ptr, it)) for it in (self.weights, gradients))
        tensors, lens = words(*range(len(gradients))), words(*map(Tensor.numel, gradients))
        self.call("set_learning_rate", c_size_t(0), c_double(rate))
        count = c_size_t(len(gradients))
        self.call("step", tensors, weights, self.precisions, F32, values, lens, count, 0, None)
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self.weights)


# A model, its loss on a random batch, and its loss on data that it is not trained on.
Task = tuple[nn.Module, Callable[[], Tensor], Callable[[], Tensor]]


def fashion() -> Callable[[], Task]:
    folder = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
    (images, labels), test = fashion_mnist(folder, "train"), fashion_mnist(folder, "t10k")

    def task() -> Task:
        model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))

        def loss() -> Tensor:
            batch = torch.randint(len(labels), (128,))
            return cross_entropy(model(images[batch]), labels[batch])

        return model, loss, lambda: cross_entropy(model(test[0]), test[1])

    return task


def prose() -> str:
    """Python's own reference manual, which every installation has."""
    return "".join(topics[name] for name in sorted(topics))


class Transformer(nn.Module):
    """Predicts the next of 32 bytes, with two layers of width 64."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 64), nn.Parameter(torch.randn(32, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 256, 0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)
        self.head, self.mask = (
            nn.Linear(64, 256),
            nn.Transformer.generate_square_subsequent_mask(32),
        )

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.layers(self.tokens(rows[:, :-1]) + self.positions, self.mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def language() -> Callable[[], Task]:
    rows = torch.tensor(list(prose().encode())).unfold(0, 33, 33)
    held_out = torch.arange(len(rows)) % 16 == 0
    train, test = rows[~held_out], rows[held_out]

    def task() -> Task:
        model = Transformer()
        return model, lambda: model(train[torch.randint(len(train), (16,))]), lambda: model(test)

    return task


def compare(name: str, task: Callable[[], Task], steps: int) -> None:
    """Prints each format's final held-out loss. The rate warms up to 3e-3, and falls to zero."""
    exact = None
    for label, (bits, dtype) in FORMATS.items():
        losses = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            model, loss, final = task()
            optimizer = AdamW(model.parameters(), bits, dtype)
            for step in range(steps):
                rate = 3e-3 * min((step + 1) / 50, 1 - step / steps)
                optimizer.step(rate, torch.autograd.grad(loss(), optimizer.parameters))
            with torch.no_grad():
                losses.append(final().item())
        mean = statistics.mean(losses)
        exact = exact or mean
        each = ", ".join(f"{it:.4f}" for it in losses)
        print(f"| {name} | {label} | {each} | {mean / exact - 1:+.2%} |", flush=True)


def distilgpt2() -> None:
    """Two copies of the real model fine-tune on the same text, each from its own gradients."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ours, theirs, start = (AutoModelForCausalLM.from_pretrained(name).eval() for _ in range(3))
    tokens = AutoTokenizer.from_pretrained(name)(prose()[:4000], return_tensors="pt").input_ids
    optimizer = AdamW(ours.parameters(), 32, torch.float32)
    reference, worst = torch.optim.AdamW(theirs.parameters(), 5e-5, fused=True), 0.0
    for batch in tokens[0, : 20 * 32].view(20, 1, 32):
        loss, expected = (model(batch, labels=batch).loss for model in (ours, theirs))
        optimizer.step(5e-5, torch.autograd.grad(loss, optimizer.parameters))
        reference.zero_grad()
        expected.backward()
        # In f64: PyTorch's own f32 norm of 82M values is off by more than the step is.
        gradients = [it.grad for it in theirs.parameters()]
        norm = torch.stack([it.norm(dtype=torch.float64) for it in gradients]).norm().float()
        nn.utils.clip_grads_with_norm_(theirs.parameters(), 1.0, norm)
        reference.step()
        worst = max(worst, abs(loss.item() - expected.item()))
    a, b, c = (nn.utils.parameters_to_vector(it.parameters()) for it in (ours, theirs, start))
    apart, moved = (it.norm(dtype=torch.float64).item() for it in (a - b, b - c))
    print(f"distilgpt2, 20 steps: losses within {worst:.1e} of PyTorch's;", end=" ")
    print(f"weights within {(a - b).abs().max():.1e}, and {apart / moved:.1e} of the way moved")


def main() -> None:
    torch.set_num_threads(1)
    checks = {
        "fashion": lambda: compare("Fashion-MNIST", fashion(), 3000),
        "language": lambda: compare("transformer", language(), 1000),
        "distilgpt2": distilgpt2,
    }
    for name in sys.argv[2:] or checks:
        checks[name]()


if __name__ == "__main__":
    main()

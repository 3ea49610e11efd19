"""Writes what PyTorch's optimizers make of 100 steps, for each rule and option.

Run it as `python pytorch_vectors.py`, with torch installed. The inputs are multiples of 1/1024 from
a small generator that tests/optim/pytorch.rs repeats, so only the results are stored.
"""

import json
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

SIZES = (37, 5)
STEPS = 100
RECORDED = (1, 10, STEPS)

RULES: list[tuple[str, dict[str, Any]]] = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.01, "betas": (0.5, 0.9), "eps": 0.01}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "betas": (0.0, 0.99), "eps": 0.01, "weight_decay": 0.2}),
    ("Adagrad", {"lr": 0.1}),
    ("Adagrad", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}),
]
# These go into a file of their own, each with one clip.
MORE_RULES: list[tuple[str, dict[str, Any]]] = [
    ("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "betas": (0.9, 0.9)}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"lr": 0.01, "amsgrad": True, "betas": (0.8, 0.95), "maximize": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.5}),
    ("NAdam", {"lr": 0.01}),
    ("NAdam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "momentum_decay": 0.1}),
    ("NAdam", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"lr": 0.01}),
    ("RAdam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RMSprop", {"lr": 0.01}),
    ("RMSprop", {"lr": 0.01, "alpha": 0.9, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"lr": 0.01, "centered": True, "maximize": True}),
    ("RMSprop", {"lr": 0.001, "momentum": 0.9}),
    ("RMSprop", {"lr": 0.001, "momentum": 0.9, "centered": True, "alpha": 0.9}),
]
# The limits bite on some steps and not on others.
CLIPS = [("none", 0.0), ("global_norm", 3.5), ("tensor_norm", 1.3), ("value", 0.5)]


def numbers() -> Iterator[float]:
    state = 1
    while True:
        state = (state * 1664525 + 1013904223) % 2**32
        yield ((state >> 21) - 1024) / 1024


def run(rule: str, settings: dict[str, Any], clip: str, limit: float) -> dict[str, Any]:
    source = numbers()
    tensors = [torch.nn.Parameter(torch.tensor(list(islice(source, size)))) for size in SIZES]
    optimizer = getattr(torch.optim, rule)(tensors, **settings)
    weights = {}
    for step in range(1, STEPS + 1):
        for tensor in tensors:
            tensor.grad = torch.tensor(list(islice(source, len(tensor))))
        if clip == "global_norm":
            torch.nn.utils.clip_grad_norm_(tensors, limit)
        elif clip == "tensor_norm":
            for tensor in tensors:
                torch.nn.utils.clip_grad_norm_(tensor, limit)
        elif clip == "value":
            torch.nn.utils.clip_grad_value_(tensors, limit)
        optimizer.step()
        if step in RECORDED:
            weights[step] = [round(value, 7) for tensor in tensors for value in tensor.tolist()]
    return {"rule": rule, **settings, "clip": clip, "limit": limit, "weights": weights}


def write(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    text = f'{{"torch":"{torch.__version__}","cases":[\n{lines}\n]}}\n'
    Path(__file__).with_name(name).write_text(text)


def main() -> None:
    write("pytorch_vectors.json", [run(*rule, *clip) for rule in RULES for clip in CLIPS])
    pairs = zip(MORE_RULES, cycle(CLIPS))
    write("pytorch_more_vectors.json", [run(*rule, *clip) for rule, clip in pairs])


if __name__ == "__main__":
    main()

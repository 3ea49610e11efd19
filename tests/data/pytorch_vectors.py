"""Writes pytorch_vectors.json: what PyTorch's optimizers make of 100 steps, for each rule and option.

Run it as `python pytorch_vectors.py`, with torch installed. The inputs are multiples of 1/1024 from
a small generator that tests/optim/pytorch.rs repeats, so only the results are stored.
"""

import json
from collections.abc import Iterator
from itertools import islice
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


def main() -> None:
    cases = [run(*rule, *clip) for rule in RULES for clip in CLIPS]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    text = f'{{"torch":"{torch.__version__}","cases":[\n{lines}\n]}}\n'
    Path(__file__).with_suffix(".json").write_text(text)


if __name__ == "__main__":
    main()

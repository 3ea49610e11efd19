"""Writes embedding_vectors.json: what PyTorch's EmbeddingBag gathers and learns over 20 steps.

Run it as `python embedding_vectors.py`, with torch installed. The values come from the generator
of pytorch_vectors.py, which tests/embedding/pytorch.rs repeats; bags and results are stored.

PyTorch's Adagrad keeps an accumulator for each value, which is one for each row only at width 1.
At other widths the row-wise rule is written out below, over the gradient that autograd gives.
"""

import json
import random
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from pytorch_vectors import numbers

ROWS = 7
STEPS = 20
RECORDED = (1, STEPS)
RATE = 0.1
EPS = 0.01
# 35 is past the widest lanes, with a tail.
RULES = [("SGD", 35), ("Adagrad", 1), ("row-wise Adagrad", 35)]

Batch = dict[str, list[int]]


def batch(chance: random.Random) -> Batch:
    """Four bags, some empty, over so few rows that most batches repeat one."""
    *offsets, total = accumulate((chance.randrange(4) for _ in range(4)), initial=0)
    return {"rows": [chance.randrange(ROWS) for _ in range(total)], "offsets": offsets}


def rounded(tensor: torch.Tensor) -> list[float]:
    return [round(value, 7) for value in tensor.flatten().tolist()]


def run(rule: str, width: int, mode: str, batches: list[Batch]) -> dict[str, Any]:
    source = numbers()

    def take(count: int) -> torch.Tensor:
        return torch.tensor(list(islice(source, count * width))).view(count, width)

    table = torch.nn.EmbeddingBag.from_pretrained(
        take(ROWS), freeze=False, mode="sum" if mode == "plain" else mode, sparse=True
    )
    accumulators = torch.zeros(ROWS, 1)
    optimizers = {
        "SGD": torch.optim.SGD(table.parameters(), lr=RATE),
        "Adagrad": torch.optim.Adagrad(table.parameters(), lr=RATE, eps=EPS),
    }
    steps = {}
    for step, bags in enumerate(batches, 1):
        rows = torch.tensor(bags["rows"], dtype=torch.long)
        offsets = torch.arange(len(rows)) if mode == "plain" else torch.tensor(bags["offsets"])
        table.zero_grad()
        gathered = table(rows, offsets)
        gathered.backward(take(len(offsets)))
        if rule in optimizers:
            optimizers[rule].step()
        else:
            gradient = table.weight.grad.to_dense()
            accumulators += gradient.square().mean(dim=1, keepdim=True)
            table.weight.data -= RATE * gradient / (accumulators.sqrt() + EPS)
        if step in RECORDED:
            steps[step] = {"gathered": rounded(gathered), "weights": rounded(table.weight)}
    return {"rule": rule, "width": width, "mode": mode, "steps": steps}


def main() -> None:
    chance = random.Random(0)
    batches = [batch(chance) for _ in range(STEPS)]
    cases = [run(*rule, mode, batches) for rule in RULES for mode in ("plain", "sum", "mean")]
    settings = {"torch": torch.__version__, "lr": RATE, "eps": EPS, "batches": batches}
    head, *lines = (json.dumps(it, separators=(",", ":")) for it in (settings, *cases))
    body = ",\n".join(lines)
    Path(__file__).with_suffix(".json").write_text(f'{head[:-1]},"cases":[\n{body}\n]}}\n')


if __name__ == "__main__":
    main()

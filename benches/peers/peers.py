"""Runs Python peers for the Rust harness, which alternates their turns with paceline's.

Each line of input is an order. "NAME THREADS ARGUMENT" sets up a peer's work, and a count does it
that many times. The answer is a line that starts with "=" and gives the seconds that took.
"""

import gzip
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import optimizers
import torch
from optimizers import Work


def fashion_mnist(folder: str, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The images and labels of "train" or "t10k"."""

    def read(name: str, header: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((Path(folder) / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8)[header:]

    labels = read("labels-idx1", 8).long()
    return read("images-idx3", 16).view(len(labels), -1) / 255.0, labels


def train(folder: str) -> Work:
    """The trainer example's model, optimizer and schedule, for 10 epochs."""
    images, labels = fashion_mnist(folder, "train")

    def run() -> None:
        layers = torch.nn.Linear(images.shape[1], 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        steps = 10 * -(-len(labels) // 64)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, 3e-5)
        for _ in range(10):
            for batch in torch.randperm(len(labels)).split(64):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
                loss.backward()
                optimizer.step()
                schedule.step()

    return run


# As in src/embedding.rs, which writes the batches to the file that these peers are given.
TABLE = 1_000_000, 64
BATCH = 1024
BAG = 16


def batches(path: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.int64).view(-1, BATCH)


def sparse_adagrad(path: str) -> Work:
    """The step alone, on sparse gradients made beforehand as a backward pass leaves them."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    weights = torch.nn.Parameter(torch.rand(TABLE) - 0.5)
    optimizer = torch.optim.Adagrad([weights], lr=0.01)
    values = torch.rand(BATCH, TABLE[1]) - 0.5
    gradients = (torch.sparse_coo_tensor(rows[None], values, TABLE) for rows in batches(path))
    turns = itertools.cycle(list(gradients))

    def step() -> None:
        weights.grad = next(turns)
        optimizer.step()

    return step


def embedding_bag(path: str) -> Work:
    weights, offsets = torch.rand(TABLE) - 0.5, torch.arange(0, BATCH, BAG)
    turns = itertools.cycle(list(batches(path)))
    return lambda: torch.nn.functional.embedding_bag(next(turns), weights, offsets, mode="sum")


def fbgemm(path: str) -> Work:
    """The backward pass alone, into which FBGEMM fuses its row-wise Adagrad."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*TABLE, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
    )
    gradient, offsets = torch.rand(BATCH, TABLE[1]) - 0.5, torch.arange(BATCH + 1)
    turns = itertools.cycle([table(rows, offsets) for rows in batches(path)])
    return lambda: next(turns).backward(gradient, retain_graph=True)


PEERS: dict[str, Callable[[str], Work]] = {
    peer.__name__: peer
    for peer in (*optimizers.PEERS, train, sparse_adagrad, embedding_bag, fbgemm)
}


def main() -> None:
    torch.manual_seed(0)
    works: list[Work] = []
    for line in sys.stdin:
        start = time.perf_counter()
        match line.rstrip("\n").split(" ", 2):
            case [name, threads, argument]:
                torch.set_num_threads(int(threads))
                works.clear()  # The last one's memory goes first.
                works.append(PEERS[name](argument))
            case [count]:
                for _ in range(int(count)):
                    works[0]()
        seconds = time.perf_counter() - start
        if torch.get_num_threads() > 1:
            time.sleep(0.02)  # OpenMP's threads spin for a while, into the next contender's turn
        print(f"\n={seconds}", flush=True)


if __name__ == "__main__":
    main()

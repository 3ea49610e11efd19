"""Runs one Python peer for the Rust harness, which alternates its turns with paceline's.

Usage: peers.py NAME THREADS ARGUMENT. Each line of input is a count. The peer does its work that
many times and prints a line that starts with "=" and gives the seconds that took.
"""

import gzip
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]


def parameter(size: str) -> torch.nn.Parameter:
    weights = torch.nn.Parameter(torch.rand(int(size)) - 0.5)
    weights.grad = torch.rand(int(size)) - 0.5
    return weights


def fused_kernel(weights: torch.Tensor, gradient: torch.Tensor) -> Work:
    """The kernel under AdamW(fused=True), with none of the optimizer's Python around it."""
    first, second = [torch.zeros_like(weights)], [torch.zeros_like(weights)]
    steps = [torch.tensor(1000.0)]
    return lambda: torch._fused_adamw_(
        [weights],
        [gradient],
        first,
        second,
        [],
        steps,
        lr=1e-3,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.01,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def fused(size: str) -> Work:
    return fused_kernel(torch.rand(int(size)) - 0.5, torch.rand(int(size)) - 0.5)


def fused_bf16(size: str) -> Work:
    """Casts into buffers that exist already, so that no allocation counts against it."""
    weights, gradient = torch.rand(int(size)) - 0.5, torch.rand(int(size)) - 0.5
    half_weights, half_gradient = weights.bfloat16(), gradient.bfloat16()
    step = fused_kernel(weights, gradient)
    return lambda: (gradient.copy_(half_gradient), step(), half_weights.copy_(weights))


def clip_step_copy(size: str) -> Work:
    weights = parameter(size)
    optimizer = torch.optim.AdamW([weights], lr=1e-3, fused=True)
    for_readers = torch.empty(int(size))
    return lambda: (
        torch.nn.utils.clip_grad_norm_([weights], 1.0),
        optimizer.step(),
        for_readers.copy_(weights.detach()),
    )


def deepspeed(size: str) -> Work:
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    step: Work = DeepSpeedCPUAdam([parameter(size)], lr=1e-3, weight_decay=0.01).step
    return step


def train(folder: str) -> Work:
    """The trainer example's model, optimizer and schedule, for 10 epochs."""

    def read(name: str, header: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((Path(folder) / name).read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8)[header:]

    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    images = read("train-images-idx3-ubyte.gz", 16).view(len(labels), -1) / 255.0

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
    peer.__name__: peer for peer in (fused, fused_bf16, clip_step_copy, deepspeed, train)
}
PEERS.update({peer.__name__: peer for peer in (sparse_adagrad, embedding_bag, fbgemm)})


def main() -> None:
    name, threads, argument = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_num_threads(int(threads))
    work = PEERS[name](argument)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            work()
        seconds = time.perf_counter() - start
        if threads != "1":
            time.sleep(0.02)  # OpenMP's threads spin for a while, into the next contender's turn
        print(f"\n={seconds}", flush=True)


if __name__ == "__main__":
    main()

"""Trains on Fashion-MNIST as one worker of `paceline-server`. Start as many as you like.

The data set is by Zalando Research (MIT licence), and in Debian's `dataset-fashion-mnist`.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import paceline.torch
import torch
from torch import Tensor, nn

DATA = Path("/usr/share/datasets/fashion-mnist")
Samples = tuple[Tensor, Tensor]


def read(folder: Path, part: str) -> Samples:
    """The images, as bytes, and the labels of `train` or `t10k`."""

    def values(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    labels = values("labels-idx1", 8).long()
    return values("images-idx3", 16).view(len(labels), 784), labels


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def backward(model: nn.Module, samples: Samples, rows: list[int] | Tensor) -> float:
    loss = nn.functional.cross_entropy(model(samples[0][rows] / 255), samples[1][rows])
    loss.backward()
    return loss.item()


@torch.no_grad()
def accuracy(model: nn.Module, samples: Samples) -> float:
    return (model(samples[0] / 255).argmax(1) == samples[1]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", default="127.0.0.1:50051", metavar="HOST:PORT")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of the four .gz files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--local-steps", type=int, help="so many steps of its own in each round")
    parser.add_argument("--bf16", action="store_true", help="halve the bytes both ways")
    parser.add_argument("--token-file", type=Path)
    parser.add_argument("--tls-authority", type=Path, help="the server's certificate")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    try:
        token = flags.token_file and flags.token_file.read_text("utf-8-sig").strip()
        train, test = read(flags.data, "train"), read(flags.data, "t10k")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the token, as UTF-8, or the data: {error}")

    model, steps = new_model(), 1 if flags.local_steps is None else flags.local_steps
    shards = paceline.Shards(len(train[1]), batch_size=128 * steps, epochs=flags.epochs)
    with paceline.Client(
        flags.connect, shards, token=token, tls_authority=flags.tls_authority, bf16=flags.bf16
    ) as client:
        if flags.local_steps is None:
            for lease in paceline.torch.leases(client, model):
                lease.figure("loss", backward(model, train, lease.batch.samples))
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
            for step in paceline.torch.local_steps(client, model, optimizer, batch_size=128):
                step.figure("loss", backward(model, train, step.batch.samples))
    # The module has the weights of its last lease. `client.pull()` gives the server's newest.
    print(f"test accuracy {accuracy(model, test):.2%}")


if __name__ == "__main__":
    main()

"""A worker of `test_hosts`. The first to get a batch of `GATES` holds it until it is let go."""

import contextlib
import sys
from pathlib import Path

import fashion
import paceline.torch
import torch
from helpers import eventually

GATES = [100, 220, 340]


def shards():
    return paceline.Shards(60_000, batch_size=128, seed=3)


def work(worker, train, at_batch=lambda number: None):
    model = fashion.new_model()
    for lease in paceline.torch.leases(worker, model):
        lease.figure("loss", fashion.backward(model, train, lease.batch.samples))
        at_batch(lease.batch.number)


def wait_at_gate(number):
    if number in GATES:
        with contextlib.suppress(FileExistsError):
            Path(f"gate-{number}").symlink_to(sys.argv[2])
            eventually(Path(f"open-{number}").exists)


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, token = fashion.read(fashion.DATA, "train"), Path("token").read_text().strip()
    secrets = {"token": token, "tls_authority": "cert.pem"}
    with paceline.Client(sys.argv[1], shards(), timeout=3, retries=40, **secrets) as client:
        print("connected", flush=True)
        input()
        work(client, train, wait_at_gate)

"""Three workers on hosts of their own race to 87% on Fashion-MNIST, for `remote.py link`.

The clock starts when all have loaded their data. The weights are scored twice a second, from the
server's host or by DDP's rank 0, whose time for that is taken off.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import fashion
import paceline.torch
import torch
from network import DEVICE, Network
from torch import distributed

GOAL, WORKERS, LIMIT_SECONDS, SCORE_SECONDS = 0.87, 3, 400.0, 0.5
OUTER = "--optimizer sgd --learning-rate 0.7 --momentum 0.9 --nesterov"


class Contender(NamedTuple):
    name: str
    batch_size: int
    rate: float
    local_steps: int = 0
    is_ddp: bool = False


CONTENDERS = [
    Contender("50 local steps of 128", 128, 2e-3, local_steps=50),
    Contender("a step for each batch of 128", 128, 2e-3),
    Contender("DDP, batches of 128", 128, 2e-3, is_ddp=True),
    Contender("a step for each batch of 1,024", 1024, 8e-3),
    Contender("DDP, batches of 1,024", 1024, 8e-3, is_ddp=True),
]


def race(contender: Contender, network: Network, server: Path) -> str:
    hub, *hosts = network.hosts
    address = f"{(hosts[0] if contender.is_ddp else hub).ip}:5000"
    if not contender.is_ddp:
        rule = (
            OUTER
            if contender.local_steps
            else f"--optimizer adamw --learning-rate {contender.rate}"
        )
        flags = f"--listen {address} --insecure --mode sync --mode-size {WORKERS} {rule}"
        hub.start(server, *flags.split())
    arguments = sys.executable, __file__, json.dumps(contender), address
    workers = [host.start(*arguments, rank) for rank, host in enumerate(hosts)]
    outputs = [it.stdout for it in workers if it.stdout is not None]
    test = fashion.read(fashion.DATA, "t10k")
    assert all(it.readline() == "ready\n" for it in outputs)
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return outputs[0].readline().strip() if contender.is_ddp else hub.call(follow, address, test)


def verdict(accuracy: float, seconds: float, steps: int) -> str | None:
    is_over = accuracy >= GOAL or seconds > LIMIT_SECONDS
    return f"{accuracy:.1%} after {seconds:.1f} s and {steps} exchanges" if is_over else None


def follow(address: str, test: fashion.Samples) -> str:
    start, model = time.perf_counter(), fashion.new_model()
    with paceline.Client(address) as client:
        client.initialize(paceline.torch.store_from(model, paceline.Rule("SGD", lr=0)).snapshot())
        while True:
            weights, now = client.pull_newer(60), time.perf_counter()
            paceline.torch.load_snapshot(model, weights)
            if result := verdict(fashion.accuracy(model, test), now - start, weights.version):
                return result
            time.sleep(max(now + SCORE_SECONDS - time.perf_counter(), 0))


def work(contender: Contender, address: str, rank: int) -> None:
    model, train = fashion.new_model(), fashion.read(fashion.DATA, "train")
    optimizer = torch.optim.AdamW(model.parameters(), lr=contender.rate, fused=True)
    if contender.is_ddp:
        os.environ["GLOO_SOCKET_IFNAME"] = DEVICE
        distributed.init_process_group("gloo", f"tcp://{address}", world_size=WORKERS, rank=rank)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return work_in_ddp(model, optimizer, train, contender.batch_size)
    size = contender.batch_size * max(contender.local_steps, 1)
    with paceline.Client(address, paceline.Shards(60_000, batch_size=size, epochs=1000)) as client:
        input("ready\n")
        if contender.local_steps:
            for step in paceline.torch.local_steps(client, model, optimizer, contender.batch_size):
                fashion.backward(model, train, step.batch.samples)
        else:
            for lease in paceline.torch.leases(client, model):
                fashion.backward(model, train, lease.batch.samples)


def work_in_ddp(
    model: torch.nn.parallel.DistributedDataParallel,
    optimizer: torch.optim.Optimizer,
    train: fashion.Samples,
    batch_size: int,
) -> None:
    test, rank = fashion.read(fashion.DATA, "t10k"), distributed.get_rank()
    orders = (torch.randperm(60_000)[rank::WORKERS] for _ in range(1000))
    input("ready\n")
    start = scored = time.perf_counter()
    for steps, rows in enumerate((it for order in orders for it in order.split(batch_size)), 1):
        optimizer.zero_grad()
        fashion.backward(model, train, rows)
        optimizer.step()
        if rank == 0 and (now := time.perf_counter()) >= scored + SCORE_SECONDS:
            if result := verdict(fashion.accuracy(model.module, test), now - start, steps):
                print(result, flush=True)
            scored = time.perf_counter()
            start += scored - now


if __name__ == "__main__":
    torch.set_num_threads(1)
    work(Contender(*json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3]))

"""Times workers of `paceline-server` from Python.

`exchange` times a take and a commit on loopback, with the server's peak memory. `workers` finds how
many workers one server feeds. `link` races to 87% on Fashion-MNIST over a slow link, and needs root.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import paceline.torch
import torch
from network import Network
from slow_link import CONTENDERS, race
from step import minilm
from torch import nn

# The package's command runs inside Python. The variable can name the one that cargo builds.
SERVER = Path(os.environ.get("PACELINE_SERVER", Path(sys.executable).with_name("paceline-server")))
ADAMW = "--optimizer adamw --learning-rate 1e-5"


@contextlib.contextmanager
def serving() -> Iterator[tuple[str, Callable[[], int]]]:
    """A server's address, and a function that gives its peak memory in bytes."""
    command = [str(SERVER), "--listen", "127.0.0.1:0", *ADAMW.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        status = Path(f"/proc/{server.pid}/status")
        try:
            address = server.stdout.readline().split()[-1]
            yield address, lambda: 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
        finally:
            server.kill()


def exchanges(address: str, model: nn.Module, bf16: bool = False) -> Iterator[None]:
    """Each `next` commits a gradient for every parameter, and takes the next lease."""
    gradients = [(it, torch.randn_like(it) / 100) for it in model.parameters()]
    shards = paceline.Shards(10**9, batch_size=1, shuffle=False)
    with paceline.Client(address, shards, bf16=bf16) as client:
        for _ in paceline.torch.leases(client, model):
            for param, gradient in gradients:
                param.grad = gradient
            yield


def echo(listener: socket.socket, size: int) -> None:
    """Takes in `size` bytes and sends as many others, as a server with no step would."""
    incoming, outgoing = np.ones(size, np.uint8), np.ones(size, np.uint8)
    with listener.accept()[0] as peer:
        while peer.recv_into(incoming.data, size, socket.MSG_WAITALL):
            peer.sendall(outgoing.data)


def raw_socket(size: int) -> Callable[[], object]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=echo, args=(listener, size), daemon=True).start()
        peer = socket.create_connection(listener.getsockname())
    incoming, outgoing = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def both_ways() -> None:
        peer.sendall(outgoing.data)
        peer.recv_into(incoming.data, size, socket.MSG_WAITALL)

    return both_ways


def exchange() -> None:
    model = minilm()[0]
    size = sum(it.nbytes for it in model.parameters())
    store = paceline.torch.store_from(model, paceline.Rule("AdamW", lr=1e-5))
    gradients = {
        name: (torch.randn_like(it) / 100).numpy() for name, it in model.named_parameters()
    }
    contenders = {"raw socket": raw_socket(size), "step": lambda: store.push(gradients)}
    with serving() as (plain, peak), serving() as (halved, _):
        idle = peak()
        loops = {"f32": exchanges(plain, model), "bf16": exchanges(halved, minilm()[0], bf16=True)}
        contenders |= {name: loop.__next__ for name, loop in loops.items()}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(35):
            for name, work in contenders.items():
                start = time.perf_counter()
                work()
                samples[name].append(1000 * (time.perf_counter() - start))
        memory = peak()
        del loops, contenders, work
    ms = {name: statistics.median(it[5:]) for name, it in samples.items()}
    print(", ".join(f"{name} {it:.1f} ms" for name, it in ms.items()))
    print(f"f32 costs {ms['f32'] / (ms['raw socket'] + ms['step']):.2f}x the socket plus the step")
    print(f"bf16 is {ms['f32'] / ms['bf16']:.2f}x faster than f32")
    print(f"the server peaks at {memory / size:.2f}x the weights, {idle / size:.2f}x of it idle")


def busy_share(make: Callable[[], nn.Module], count: int, seconds: float) -> float:
    """The share of their time that `count` workers compute, when a batch takes `seconds`."""
    ready, ended = threading.Barrier(count + 1), threading.Event()
    spans: list[tuple[float, float]] = []

    def work(at: int, model: nn.Module) -> None:
        loop = exchanges(address, model)
        next(loop)
        ready.wait()
        time.sleep(seconds * at / count)
        while not ended.is_set():
            start = time.perf_counter()
            time.sleep(seconds)
            next(loop)
            spans.append((start, time.perf_counter()))

    with serving() as (address, _):
        threads = [threading.Thread(target=work, args=(at, make())) for at in range(count)]
        for thread in threads:
            thread.start()
        ready.wait()
        # The server's buffers for each worker are made, and their pages faulted in, until then.
        settled = time.perf_counter() + 8 * seconds
        time.sleep(2 + 14 * seconds)
        ended.set()
        for thread in threads:
            thread.join()
    return seconds / statistics.mean(end - start for start, end in spans if start > settled)


def workers() -> None:
    def small() -> nn.Module:
        return nn.Sequential(nn.Linear(784, 256), nn.Linear(256, 10))

    for name, make, seconds, counts in [
        ("an MLP of 200,000", small, 0.1, [16, 32, 64, 128]),
        ("MiniLM", lambda: minilm()[0], 1.0, [2, 4, 8, 16]),
    ]:
        shares = [f"{it} workers {busy_share(make, it, seconds):.0%}" for it in counts]
        print(f"{name}, {seconds} s a batch, computing:", ", ".join(shares), flush=True)


def link() -> None:
    for contender in CONTENDERS:
        with Network(4, round_trip=0.05) as network:
            print(f"{contender.name}: {race(contender, network, SERVER)}", flush=True)


if __name__ == "__main__":
    sections = {it.__name__: it for it in (exchange, workers, link)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    torch.set_num_threads(1)
    sections[parser.parse_args().section]()

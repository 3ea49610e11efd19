"""Times a follower of a module beside PyTorch's shared tensors, which are copied under a lock.

It prints a line that starts with "=" and gives median seconds: a refresh and the locked copy; the
same two with a read of every weight after them; and a refresh when nothing has changed.
"""

import multiprocessing
import os
import statistics
import timeit
from collections.abc import Callable

import paceline.torch
import torch

TENSORS, WEIGHTS = 100, 1 << 24


def model() -> torch.nn.Module:
    return torch.nn.ParameterList(torch.rand(WEIGHTS // TENSORS) for _ in range(TENSORS))


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return list(module.parameters())


@torch.no_grad()
def main() -> None:
    name, learner, ours, theirs = f"peers-{os.getpid()}", model(), model(), model()
    publisher = paceline.torch.Publisher(name, learner)
    follower = paceline.torch.Follower(name, ours)
    shared, source, own = map(weights_of, (model().share_memory(), learner, theirs))
    lock = multiprocessing.Lock()

    def copy() -> None:
        with lock:
            torch._foreach_copy_(own, shared)

    def turn(take: Callable[[], object], reader: torch.nn.Module) -> tuple[float, float]:
        weights = weights_of(reader)
        taken = timeit.timeit(take, number=1)
        return taken, taken + timeit.timeit(lambda: [it.sum() for it in weights], number=1)

    by_threads = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        turns = []
        for _ in range(31):
            publisher.publish()
            refresh, refresh_and_read = turn(follower.refresh, ours)
            torch._foreach_copy_(shared, source)
            copied, copied_and_read = turn(copy, theirs)
            turns.append((refresh, copied, refresh_and_read, copied_and_read))
        by_threads.append([statistics.median(times) for times in zip(*turns, strict=True)])
    unchanged = statistics.median(timeit.repeat(follower.refresh, number=10_000)) / 10_000
    # Each side with the number of threads that suits it.
    print("=", *map(min, *by_threads), unchanged)


if __name__ == "__main__":
    main()

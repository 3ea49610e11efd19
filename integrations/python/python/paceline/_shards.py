"""Who reads which samples."""

import time
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Self

from . import _native
from ._errors import InvalidError, WaitTimeoutError
from ._native import Shards as NativeShards

# A wait for a batch looks again after an eighth of the time that it has taken, up to this.
_LONGEST_NAP_SECONDS = 0.002


@dataclass(frozen=True)
class Batch:
    """All of it depends only on its number and the shards. `seed` is for its random numbers."""

    number: int
    epoch: int
    seed: int
    samples: list[int]


def take(
    worker: _native.ShardsWorker | _native.PodWorker, progress: Callable[[], object], timeout: float
) -> Batch | None:
    """Waits for the next batch, until `progress` has stood still for `timeout` seconds."""
    seen, since = None, 0.0
    while True:
        ready, batch = worker.try_take()
        if ready:
            return None if batch is None else Batch(*batch)
        if (done := progress()) != seen:
            seen, since = done, time.monotonic()
        waited = time.monotonic() - since
        if waited > timeout:
            raise WaitTimeoutError(f"no batch came within {timeout} s, while others hold the rest")
        time.sleep(min(waited / 8, _LONGEST_NAP_SECONDS))


@dataclass(frozen=True, eq=False)
class Shards:
    """Deals the indices below `samples` to workers, so that each counts once an epoch.

    `resume` is an earlier run's `progress()`. The timeouts are in seconds.
    """

    samples: int
    _: KW_ONLY
    batch_size: int = 32
    epochs: int = 1
    seed: int = 0
    shuffle: bool = True
    workers: int = 1
    balance: bool = True
    fingerprint: int | None = None
    lease_timeout: float = 30.0
    take_timeout: float = 600.0
    resume: InitVar[str | None] = None
    _native: NativeShards = field(init=False, repr=False)

    def __post_init__(self, resume: str | None) -> None:
        if not self.take_timeout > 0:
            raise InvalidError(f"take_timeout is {self.take_timeout}, expected seconds above 0")
        object.__setattr__(self, "_native", _native.ShardsBuilder(self).build(resume))

    def join(self, rank: int) -> "ShardsWorker":
        """Adds a worker under a rank that is free."""
        return ShardsWorker(self, rank)

    @property
    def epoch(self) -> int:
        """The first epoch that is not complete."""
        return self._native.position()[0]

    @property
    def batches_done(self) -> int:
        return self._native.position()[1]

    @property
    def batches(self) -> int:
        """The batches of all epochs."""
        return self._native.position()[2]

    def progress(self) -> str:
        """Which batches are done, as a text to keep beside a checkpoint."""
        return self._native.progress()


class ShardsWorker:
    """One thread's batches. Each counts once the loop's body has ended without a `break` or an
    exception. The worker leaves with its loop, and the others take what it has not done.
    """

    def __init__(self, shards: Shards, rank: int) -> None:
        self.rank, self._shards, self._native = rank, shards, shards._native.join(rank)

    def __iter__(self) -> Iterator[Batch]:
        shards = self._shards
        with self:
            while batch := take(self._native, shards._native.position, shards.take_timeout):
                yield batch
                self._native.commit()

    def heartbeat(self) -> None:
        """Renews the lease, during a batch that outlasts the lease timeout."""
        self._native.heartbeat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.close()

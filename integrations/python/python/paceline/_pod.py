"""A training run on several threads."""

import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, Self

from . import _native
from ._arrays import Array, span
from ._errors import Error, InvalidError, PodError
from ._folder import Folder
from ._lease import Lease
from ._shards import Batch, Shards, take
from ._store import Snapshot, Store, StrPath

# How often `Pod.run` looks for workers that have ended, and for ranks to restart.
_LOOK_SECONDS = 0.01


class _PodLease(Lease):
    def __init__(self, worker: _native.PodWorker, batch: Batch) -> None:
        self._worker, self._snapshot = worker, Snapshot(worker.snapshot())
        super().__init__(batch, self._snapshot._native)

    def _weights(self) -> Snapshot:
        return self._snapshot

    def _set_gradient(self, name: str, array: Array, *, is_kept: bool) -> None:
        self._worker.gradient(name, span(array))

    def _set_assignment(self, name: str, array: Array) -> None:
        self._worker.assign(name, span(array))

    def _add_increment(self, name: str, amount: int) -> None:
        self._worker.increment(name, amount)

    def _set_figure(self, name: str, value: float) -> None:
        self._worker.figure(name, value)


class Worker:
    """One thread's leases. Each is committed once the loop's body has ended. After a `break` or
    an exception, its batch is issued again. The worker leaves at the end of its `with` block.
    """

    def __init__(self, pod: "Pod", rank: int) -> None:
        self.rank, self.pod, self._native = rank, pod, pod._native.join(rank)
        self._looping = False

    def __iter__(self) -> Iterator[Lease]:
        if self._looping:
            raise InvalidError(f"worker {self.rank} is in a loop already")
        self._looping = True
        try:
            while batch := self._take():
                lease = _PodLease(self._native, batch)
                try:
                    yield lease
                finally:
                    lease._has_ended = True
                self._native.commit()
        finally:
            self._looping = False
            self._native.release()

    def _take(self) -> Batch | None:
        pod = self.pod
        try:
            return take(self._native, lambda: (pod.batches_done, pod._hooks), pod._take_timeout)
        except PodError as error:
            if isinstance(pod._cause, KeyboardInterrupt):
                raise pod._cause from None
            raise error from pod._cause

    def heartbeat(self) -> None:
        """Renews the lease, during work that outlasts the lease timeout."""
        self._native.heartbeat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.close()


class Boundary:
    """A run that stands still for its hook, with `epoch` epochs complete."""

    def __init__(self, pod: "Pod", epoch: int, snapshot: Snapshot) -> None:
        self.pod, self.epoch, self.snapshot = pod, epoch, snapshot
        self._is_best = self._stops = False

    def keep_as_best(self) -> None:
        """Has these weights saved as `best.safetensors`, once the hook returns."""
        self._is_best = True

    def stop(self) -> None:
        """Ends the run, once the hook returns."""
        self._stops = True


class Pod:
    """Trains `store` on `shards`, with each sample counted once across failures and resumes.

    `mode` is `"async"`, or a name with its number, as in `("sync", 8)`. `hook` runs after
    each epoch, or every `hook_steps` steps. The end of a `with` block shuts the pod down.
    """

    def __init__(
        self,
        store: Store,
        shards: Shards,
        *,
        mode: Literal["async"] | tuple[Literal["sync", "quorum", "bulk", "stale"], int] = "async",
        checkpoints: Folder | StrPath | None = None,
        hook: Callable[[Boundary], object] | None = None,
        hook_steps: int | None = None,
        failure_limit: int = 3,
        skip_refused: bool = False,
    ) -> None:
        if isinstance(mode, str) and mode != "async":
            raise InvalidError(f"mode is {mode!r}, expected 'async' or, say, ('sync', 8)")
        if hook is None and hook_steps is not None:
            raise InvalidError("hook_steps is given with no hook")
        if shards.batches_done:
            raise InvalidError("the shards have progress, and a pod takes its own from the store")
        if not (checkpoints is None or isinstance(checkpoints, Folder)):
            checkpoints = Folder(checkpoints)
        self.store, self._workers, self._take_timeout = store, shards.workers, shards.take_timeout
        self._hook, self._hooks, self._warned, self._stopped = hook, 0, 0, False
        self._cause: BaseException | None = None
        # The collector cannot see a cycle through the native pod.
        weak = weakref.proxy(self)
        self._native = _native.Pod(
            store._native,
            _native.ShardsBuilder(shards),
            (mode, 0) if isinstance(mode, str) else mode,
            None if checkpoints is None else checkpoints._native,
            (failure_limit, skip_refused),
            None if hook is None else (lambda *at: weak._call_hook(*at), hook_steps),
        )
        self._warn()

    def _call_hook(self, epoch: int, snapshot: _native.Snapshot) -> tuple[bool, bool]:
        assert self._hook is not None
        self._hooks += 1
        boundary = Boundary(self, epoch, Snapshot(snapshot))
        try:
            self._hook(boundary)
        except BaseException as error:
            self._cause = error
            raise
        self._stopped |= boundary._stops
        return boundary._is_best, boundary._stops

    def _warn(self) -> None:
        for message in self._native.warnings()[self._warned :]:
            self._warned += 1
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def join(self, rank: int) -> Worker:
        """Adds a worker for a thread of your own."""
        return Worker(self, rank)

    def run(self, work: Callable[[Worker], object]) -> None:
        """Calls `work` on a thread for each worker, and again for one that raised; then shuts down.

        Ctrl-C lets the batches in flight end, saves, and raises `KeyboardInterrupt`.
        """
        # Each thread, with its rank and the count of failures when it began.
        threads: dict[threading.Thread, tuple[int, int]] = {}

        def start(workers: list[Worker]) -> None:
            failures = self._native.failures()
            for worker in workers:
                name = f"paceline-worker-{worker.rank}"
                # A daemon, so that one which hangs can be left behind.
                thread = threading.Thread(None, self._work, name, (work, worker), daemon=True)
                threads[thread] = worker.rank, failures[-1][0] + 1 if failures else 0
                thread.start()

        def is_awaited(thread: threading.Thread) -> bool:
            if not thread.is_alive() or self._goes_on():
                return thread.is_alive()
            rank, since = threads[thread]
            return not any(it[0] >= since and it[1] == rank for it in self._native.failures())

        try:
            start([self.join(rank) for rank in range(self._workers)])
            while any(map(is_awaited, threads)) or (self._goes_on() and self._native.vacancies()):
                time.sleep(_LOOK_SECONDS)
                self._warn()
                for rank in self._native.vacancies() if self._goes_on() else []:
                    # The worker that failed may not have left yet.
                    with contextlib.suppress(InvalidError, PodError):
                        start([self.join(rank)])
            unfinished = self._goes_on()
        finally:
            self.shutdown()
        if unfinished and isinstance(self._cause, MemoryError):
            raise PodError("the run stopped: its last worker ran out of memory") from self._cause

    def _work(self, work: Callable[[Worker], object], worker: Worker) -> None:
        with worker:
            try:
                work(worker)
            except BaseException as error:  # noqa: BLE001 (it becomes a failure of the worker)
                # These raise if the run has stopped, or the worker has been failed already.
                with contextlib.suppress(Error):
                    self._native.check()
                    worker.heartbeat()
                    self._cause = error
                    message = f"{type(error).__name__}: {error}"
                    self._native.fail(worker.rank, isinstance(error, MemoryError), message)
                    warning = f"worker {worker.rank} failed: {message}"
                    warnings.warn(warning, RuntimeWarning, stacklevel=1)

    def _goes_on(self) -> bool:
        try:
            self._native.check()
        except Error:
            return False
        return not self._stopped and self.batches_done < self.batches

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

    @property
    def figures(self) -> dict[str, float]:
        """The mean of each reported figure over the latest epoch."""
        return dict(self._native.figures())

    @property
    def failures(self) -> list[str]:
        return [description for _, _, description in self._native.failures()]

    def metadata(self, key: str) -> str | None:
        """The text that checkpoints hold under `key`."""
        return self._native.metadata(key)

    def set_metadata(self, key: str, value: str) -> None:
        self._native.set_metadata(key, value)

    def save(self) -> Path:
        """Saves a checkpoint now. The workers go on."""
        return self._native.save()

    def stop(self) -> None:
        """Ends the handing out of batches, and returns at once."""
        self._stopped = True
        self._native.stop()

    def shutdown(self) -> None:
        """Stops, waits for the batches in flight, saves, and raises what stopped the run."""
        self.stop()
        ended: Future[None] = Future()

        def end() -> None:
            try:
                self._native.shutdown()
                self._native.check()
                ended.set_result(None)
            except BaseException as error:  # noqa: BLE001 (the caller raises it)
                ended.set_exception(error)

        # On a thread, since Ctrl-C cannot reach the native wait.
        threading.Thread(target=end, name="paceline-shutdown", daemon=True).start()
        try:
            ended.result()
        except PodError as error:
            raise error from self._cause
        self._warn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

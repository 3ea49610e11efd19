"""A worker of a parameter server."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array, fitted_push, spans
from ._connection import Connection, read_authority
from ._errors import InvalidError
from ._heartbeats import Heartbeats
from ._lease import Lease
from ._pulled import Pulled, RemoteLease
from ._shards import Batch, Shards
from ._store import Receipt, Snapshot, StrPath

# Gives the arrays that the next take writes straight into, and whether all of them still hold what
# the last take left there.
Lender = Callable[[], tuple[Mapping[str, Array], bool]]


class Client:
    """A connection to `paceline-server` at `address`, which is `host:port`, for one thread.

    Looping over it gives leases of `shards`, as a pod's `Worker` does. It leaves the run at the end
    of its `with` block.

    `tls_authority` is the file of the certificate to trust, and `bf16` halves the bytes both ways.
    An attempt at a call may take `timeout` seconds, and is made again up to `retries` times. A
    thread renews the lease every `heartbeat_seconds`, until a batch has taken `hang_timeout`.
    """

    def __init__(
        self,
        address: str,
        shards: Shards | None = None,
        *,
        token: str | None = None,
        tls_authority: StrPath | None = None,
        insecure: bool = False,
        bf16: bool = False,
        data_hash: int | None = None,
        timeout: float = 30.0,
        retries: int = 20,
        heartbeat_seconds: float = 1.0,
        hang_timeout: float = 300.0,
    ) -> None:
        if not 0 < heartbeat_seconds <= 86_400:
            raise InvalidError(f"heartbeat_seconds is {heartbeat_seconds}, expected 0 to a day")
        if not hang_timeout > 0:
            raise InvalidError(f"hang_timeout is {hang_timeout}, expected seconds above 0")
        if shards is None and data_hash is not None:
            raise InvalidError("data_hash is given with no shards")
        if shards is not None and shards.batches_done:
            raise InvalidError("the shards have progress, and a server keeps its own")
        if shards is not None and shards.lease_timeout != Shards.lease_timeout:
            raise InvalidError("the shards have a lease_timeout: give the server --lease-timeout")
        self._heartbeats = Heartbeats(heartbeat_seconds, hang_timeout)
        self._pulled: Pulled | None = None
        self._lease: RemoteLease | None = None
        self._looping = False
        self._native = _native.Client(
            Connection(address, token, read_authority(tls_authority), insecure, timeout, retries),
            None if shards is None else (shards, shards.take_timeout, data_hash),
            bf16,
            self._heartbeats.poll,
        )

    def initialize(self, model: Snapshot) -> bool:
        """Gives a server that has no model these tensors, and says whether this call did so.

        If it has one, that must have the same names, shapes and types.
        """
        with self._heartbeats.turn():
            return self._native.initialize(model._native)

    def pull(self) -> Snapshot:
        """A copy of the newest weights. Only the tensors that have changed are sent."""
        return self._pull(None).copy

    def pull_newer(self, timeout: float) -> Snapshot:
        """Waits up to `timeout` seconds for the server to move on from the last pull, and pulls."""
        return self._pull(timeout).copy

    def push(
        self,
        gradients: Mapping[str, ArrayLike] | None = None,
        *,
        assign: Mapping[str, ArrayLike] | None = None,
        keys: Iterable[tuple[int, int]] = (),
        max_staleness: int | None = None,
    ) -> Receipt | None:
        """As `Store.push`, computed on the last pull. It applies once however often it is retried,
        and gives `None` if an attempt whose answer was lost has applied it.
        """
        stepped, assigned = fitted_push(self._pulled or self._pull(None), gradients, assign)
        with self._heartbeats.turn():
            receipt = self._native.push(spans(stepped), spans(assigned), list(keys), max_staleness)
        return None if receipt is None else Receipt(*receipt)

    def heartbeat(self) -> None:
        """Shows that the batch is making progress, so that `hang_timeout` starts again."""
        self._heartbeats.note_progress()

    def __iter__(self) -> Iterator[Lease]:
        return self._leases(lambda: ({}, True))

    def _leases(self, lend: Lender) -> Iterator[Lease]:
        if self._looping:
            raise InvalidError("the client is in a loop already")
        self._looping = True
        try:
            with self._heartbeats.running(self._native.heartbeat):
                while lease := self._take(*lend()):
                    try:
                        yield lease
                    finally:
                        lease._has_ended, self._lease = True, None
                    self._commit(lease)
        finally:
            self._looping = False

    def _take(self, lent: Mapping[str, Array], are_intact: bool) -> RemoteLease | None:
        with self._heartbeats.turn():
            batch = self._native.take(spans(lent), are_intact)
            if batch is None:
                return None
            self._pulled = Pulled(self._native, lent)
        self._heartbeats.note_progress()
        self._lease = RemoteLease(Batch(*batch), self._pulled)
        return self._lease

    def _commit(self, lease: RemoteLease) -> None:
        gradients, assignments = spans(lease._gradients), spans(lease._assignments)
        increments, figures = list(lease._increments.items()), list(lease._figures.items())
        with self._heartbeats.turn():
            self._native.commit(gradients, assignments, increments, figures)
        # The caller's variable keeps the lease while the next gradients are computed.
        lease._gradients.clear()

    def _pull(self, newer_within: float | None) -> Pulled:
        if self._lease is not None:
            # It is copied before its memory is written over.
            self._lease._weights()
        with self._heartbeats.turn():
            self._native.pull(newer_within)
            self._pulled = Pulled(self._native, {})
        return self._pulled

    def _has_model(self) -> bool:
        with self._heartbeats.turn():
            return self._native.has_model()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lease is not None:
            self._lease._has_ended, self._lease = True, None
        with self._heartbeats.turn():
            self._native.close()

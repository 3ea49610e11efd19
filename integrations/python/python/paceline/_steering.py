"""An operator's calls to a parameter server."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from . import _native
from ._connection import Connection, read_authority
from ._errors import InvalidError
from ._store import Snapshot, StrPath, patterns

_RULE_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


@dataclass(frozen=True)
class ServerStatus:
    """A server's progress and settings. It prints as `paceline-server status` does.

    `figures` has the means over the latest epoch, and `learning_rates` each trained tensor's rate
    before the schedule. `version` is `None` until the server has a model.
    """

    version: int | None
    epoch: int
    batches_done: int
    batches: int
    workers: int
    stopped: bool
    error: str | None
    figures: dict[str, float]
    learning_rates: dict[str, float]
    frozen: list[str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


class Steering:
    """Watches and changes a running server. The settings are those of a `Client`, and `token` is
    the server's steering token, if it has one.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls_authority: StrPath | None = None,
        insecure: bool = False,
        timeout: float = 900.0,
        retries: int = 3,
    ) -> None:
        authority, self._lock = read_authority(tls_authority), threading.Lock()
        self._native = _native.Steering(
            Connection(address, token, authority, insecure, timeout, retries)
        )

    def status(self) -> ServerStatus:
        with self._lock:
            return _status(self._native.status())

    def configure(
        self,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        freeze: Iterable[str] = (),
        unfreeze: Iterable[str] = (),
        max_grad_norm: float | None = None,
        **settings: Any,
    ) -> ServerStatus:
        """Changes what it is given and nothing else, all or none, and gives the new status.

        `settings` are any of `lr`, `weight_decay`, `momentum`, `betas` and `eps`. `groups` has such
        settings by pattern, and `freeze` and `unfreeze` are patterns.
        """
        rule, own = _rule(settings), [(key, _rule(it)) for key, it in (groups or {}).items()]
        freezing = patterns(freeze), patterns(unfreeze)
        with self._lock:
            return _status(self._native.configure(rule, own, *freezing, max_grad_norm))

    def save(self) -> Path:
        """Saves a checkpoint, and gives its file on the server's machine."""
        with self._lock:
            return self._native.save()

    def export(self, *, averaged: bool = False) -> Snapshot:
        """A copy of the newest weights, or of their moving averages, as its own version 0."""
        with self._lock:
            return Snapshot(self._native.export(averaged))

    def stop(self) -> Path | None:
        """Ends the run, waits for the workers to leave, and gives the last checkpoint's file."""
        with self._lock:
            return self._native.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._native.close()


def _rule(settings: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(settings.keys() - set(_RULE_SETTINGS)):
        raise InvalidError(f"{unknown[0]!r} cannot be changed, expected one of {_RULE_SETTINGS}")
    return {key: settings.get(key) for key in _RULE_SETTINGS}


def _status(fields: dict[str, Any]) -> ServerStatus:
    return ServerStatus(_text=fields.pop("text"), **fields)

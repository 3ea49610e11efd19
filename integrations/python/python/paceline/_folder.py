"""A run's checkpoints."""

import warnings
from pathlib import Path
from typing import Self

from . import _native
from ._store import Store, StrPath


class Folder:
    """Numbered checkpoints, of which the newest `keep` stay. A pod saves `every_seconds`.

    Within `with`, no other process can save there.
    """

    def __init__(self, path: StrPath, *, keep: int = 3, every_seconds: float = 300.0) -> None:
        self._native = _native.Folder(path, keep, every_seconds)

    def __enter__(self) -> Self:
        self._native.set_locked(True)
        return self

    def __exit__(self, *_: object) -> None:
        self._native.set_locked(False)

    def save(self, store: Store) -> Path:
        """Saves `store` as the newest file, unless that holds the same already."""
        return self._native.save(store._native)

    def resume(self, store: Store) -> Path | None:
        """Continues `store` from the newest intact file. Gives `None` if the folder has none."""
        resumed = self._native.resume(store._native)
        if resumed is None:
            return None
        for message in resumed[1]:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return resumed[0]

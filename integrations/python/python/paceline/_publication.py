"""A store for other processes, in shared memory."""

import weakref
from typing import Literal, Self

from . import _native
from ._errors import InvalidError
from ._store import Store, StrPath

FOLDER = "/dev/shm"
MAX_FOLLOWERS = 64


class Publication:
    """Publishes `store` under `name` whenever it changes, and applies its followers' pushes.

    Closing it, or the end of the program, frees the name.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        *,
        precision: Literal["f32", "bf16", "f16"] = "f32",
        max_followers: int = MAX_FOLLOWERS,
        folder: StrPath = FOLDER,
    ) -> None:
        if not isinstance(store, Store):
            raise InvalidError(f"store is a {type(store).__name__}, expected a paceline.Store")
        self._native = _native.Publication(name, store._native, precision, max_followers, folder)
        self._close = weakref.finalize(self, self._native.close)

    def flush(self) -> None:
        """Returns once followers can take the store's present version."""
        self._native.flush()

    def close(self) -> None:
        """Publishes the last version and frees the name."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

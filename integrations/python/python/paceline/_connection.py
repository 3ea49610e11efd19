"""How a client or an operator reaches a server."""

from pathlib import Path
from typing import NamedTuple

from ._errors import InvalidError, IoError
from ._store import StrPath

_MAX_BYTES = 1 << 20


class Connection(NamedTuple):
    address: str
    token: str | None
    authority: bytes | None
    insecure: bool
    timeout: float
    retries: int


def read_authority(path: StrPath | None) -> bytes | None:
    if path is None:
        return None
    try:
        with Path(path).open("rb") as file:
            pem = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise IoError(f"cannot read the TLS authority {path}: {error.strerror}") from None
    if len(pem) > _MAX_BYTES:
        raise InvalidError(f"{path} is over the limit of 1 MiB")
    try:
        return pem.decode("utf-8-sig").encode()
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not in UTF-8, expected a certificate in PEM") from None

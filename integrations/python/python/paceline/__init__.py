"""Shared state for trainers. The optimizers for PyTorch are in `paceline.torch`."""

from ._client import Client
from ._errors import (
    CheckpointError,
    Error,
    InvalidError,
    IoError,
    NonFiniteError,
    OutOfMemoryError,
    PodError,
    PublishError,
    ServerError,
    StaleError,
    UnknownTensorError,
    UnsupportedTensorError,
    WaitTimeoutError,
)
from ._folder import Folder
from ._lease import Lease
from ._native import VERSION as __version__
from ._pod import Boundary, Pod, Worker
from ._publication import Publication
from ._settings import Rule, Schedule
from ._shards import Batch, Shards, ShardsWorker
from ._steering import ServerStatus, Steering
from ._store import Receipt, Snapshot, Store

__all__ = [
    "Batch",
    "Boundary",
    "CheckpointError",
    "Client",
    "Error",
    "Folder",
    "InvalidError",
    "IoError",
    "Lease",
    "NonFiniteError",
    "OutOfMemoryError",
    "Pod",
    "PodError",
    "Publication",
    "PublishError",
    "Receipt",
    "Rule",
    "Schedule",
    "ServerError",
    "ServerStatus",
    "Shards",
    "ShardsWorker",
    "Snapshot",
    "StaleError",
    "Steering",
    "Store",
    "UnknownTensorError",
    "UnsupportedTensorError",
    "WaitTimeoutError",
    "Worker",
    "__version__",
]

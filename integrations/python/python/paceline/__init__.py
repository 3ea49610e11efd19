"""Shared state for trainers. The optimizers for PyTorch are in `paceline.torch`."""

from ._errors import (
    CheckpointError,
    Error,
    InvalidError,
    IoError,
    NonFiniteError,
    OutOfMemoryError,
    PodError,
    PublishError,
    StaleError,
    UnknownTensorError,
    UnsupportedTensorError,
    WaitTimeoutError,
)
from ._folder import Folder
from ._native import VERSION as __version__
from ._pod import Boundary, Lease, Pod, Worker
from ._publication import Publication
from ._settings import Rule, Schedule
from ._shards import Batch, Shards, ShardsWorker
from ._store import Receipt, Snapshot, Store

__all__ = [
    "Batch",
    "Boundary",
    "CheckpointError",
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
    "Shards",
    "ShardsWorker",
    "Snapshot",
    "StaleError",
    "Store",
    "UnknownTensorError",
    "UnsupportedTensorError",
    "WaitTimeoutError",
    "Worker",
    "__version__",
]

"""paceline for PyTorch: optimizers that replace `torch.optim`'s, and modules as workers."""

from ._leases import LocalStep, leases, local_steps
from ._module import load_snapshot, store_from
from ._optimizer import Optimizer
from ._publish import Follower, Publisher
from ._rules import SGD, Adagrad, Adam, AdamW, Lion, NAdam, RAdam, RMSprop

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Follower",
    "Lion",
    "LocalStep",
    "NAdam",
    "Optimizer",
    "Publisher",
    "RAdam",
    "RMSprop",
    "leases",
    "load_snapshot",
    "local_steps",
    "store_from",
]

"""paceline for PyTorch: optimizers that replace `torch.optim`'s, and modules in a pod."""

from ._module import leases, load_snapshot, store_from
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
    "NAdam",
    "Optimizer",
    "Publisher",
    "RAdam",
    "RMSprop",
    "leases",
    "load_snapshot",
    "store_from",
]

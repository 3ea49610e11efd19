import contextlib

import paceline.torch
import torch

# Every rule, with settings under which it keeps moments.
RULES = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "NAdam": {},
    "RAdam": {},
    "Adagrad": {"initial_accumulator_value": 3.0},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Lion": {},
}
IN_PYTORCH = [name for name in RULES if name != "Lion"]
FORMATS = ["f32", "16bit", "8bit"]


def ours(name, params, **settings):
    return getattr(paceline.torch, name)(params, **{"lr": 0.01, **RULES[name], **settings})


def theirs(name, params, **settings):
    return getattr(torch.optim, name)(params, **{"lr": 0.01, **RULES[name], **settings})


def random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(dtype=torch.float32, shapes=((5, 60), (7,), (), (0, 3))):
    return [torch.nn.Parameter(random(it, seed).to(dtype)) for seed, it in enumerate(shapes)]


def copies(params):
    return [torch.nn.Parameter(it.detach().clone()) for it in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, before_step=lambda params: None):
    """Takes the steps in the range `steps`, whose gradients depend only on their numbers."""
    params = params_of(optimizer)
    for step in steps:
        for index, param in enumerate(params):
            param.grad = random(param.shape, 100 + 10 * step + index).to(param.dtype)
        before_step(params)
        optimizer.step()
    return params


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same(actual, expected):
    assert_close(actual, expected, 0)


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

import contextlib
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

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


SERVER = Path(sys.executable).with_name("paceline-server")
DOCS = Path(__file__).parents[3] / "docs"


def address_of(server):
    """Waits until the process listens."""
    return next(it.split()[-1] for it in server.stdout if it.startswith("listening on "))


@contextlib.contextmanager
def serving(flags="--optimizer sgd --learning-rate 1", **options):
    """The address of a `paceline-server` on loopback."""
    command = [SERVER, "--listen", "127.0.0.1:0", *shlex.split(flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield address_of(server)
        finally:
            server.kill()


def make_secrets(folder, ip):
    """Runs the guide's recipe, which makes `token`, `cert.pem` and `key.pem`."""
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / "grpc.md").read_text("utf-8"), re.DOTALL)
    [recipe] = [it.replace("10.0.0.5", ip) for it in blocks if "openssl req" in it]
    subprocess.run(["sh", "-ec", recipe], cwd=folder, check=True, capture_output=True)
    return "--token-file token --tls-certificate cert.pem --tls-key key.pem"


def eventually(find):
    """Waits for what another process brings about. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found

"""Times AdamW with a clip, from Python, against PyTorch and DeepSpeed.

`step` times the optimizer alone, `train` a whole training step, and `memory` gives that step's peak.
The contenders take turns within one run, and each figure is a median. It needs transformers and
timm, and for `step` the packages of benches/peers.
"""

import argparse
import functools
import multiprocessing
import os
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import paceline.torch
import torch
from paceline import _native
from paceline.torch._threads import threads_for
from torch import Tensor, nn

Work = Callable[[], object]
Model = tuple[nn.Module, Callable[[], Tensor]]
FORMATS: list[Any] = ["f32", "16bit", "8bit"]


def distilgpt2() -> Model:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    tokens = torch.randint(50_257, (2, 64))
    return model, lambda: model(tokens, labels=tokens).loss


def minilm() -> Model:
    import transformers

    sizes: Any = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    tokens = torch.randint(30_522, (8, 32))
    return model, lambda: model(tokens).pooler_output.square().sum()


def resnet18() -> Model:
    import timm

    model = timm.create_model("resnet18")
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))
    return model, lambda: nn.functional.cross_entropy(model(images), labels)


def policy() -> Model:
    hidden = [layer for inputs in (64, 256, 256) for layer in (nn.Linear(inputs, 256), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(256, 8))
    observations, actions = torch.randn(64, 64), torch.randn(64, 8)
    return model, lambda: (model(observations) - actions).square().sum()


MODELS = {it.__name__: it for it in (distilgpt2, minilm, resnet18, policy)}


def contender(name: str, params: list[nn.Parameter]) -> Work:
    if name in FORMATS:
        settings: dict[str, Any] = {"moments": name, "max_grad_norm": 1.0}
        return paceline.torch.AdamW(params, lr=1e-5, **settings).step
    optimizer = torch.optim.AdamW(params, lr=1e-5, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def native_call(step: Any, params: list[Any], parks: bool = True) -> Work:
    """The step in Rust, with none of the Python around it. It `parks` PyTorch's threads, or not."""
    step()
    optimizer = step.__self__
    rule, bindings = _native.Rule("AdamW", optimizer.param_groups[0]), optimizer._bindings
    entries = [(bindings[id(it)].native, rule, it.grad.data_ptr(), 0) for it in params]
    size = sum(it.numel() for it in params)
    unparked = functools.cache(lambda count: _native.Threads(count, 0))

    def call() -> float:
        threads = threads_for(size) if parks else unparked(torch.get_num_threads())
        return _native.run_step(entries, threads, 1.0, True, None)

    return call


def race(works: dict[str, Work], seconds: float, repeats: int) -> dict[str, float]:
    """Each timing follows an operation of PyTorch's, whose threads are then still spinning.

    The order changes in each round: the allocator's state can alternate from one step to the next.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    scratch = torch.zeros(1 << 16)
    for work in works.values():
        work()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 9:
        for name, work in random.sample(list(works.items()), len(works)):
            for _ in range(repeats):
                scratch.add_(1)
                start = time.perf_counter()
                work()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}


def steps(model: Model) -> dict[str, Work]:
    sys.path.append(str(Path(__file__).parents[3] / "benches" / "peers"))
    import optimizers as peers

    sizes = ",".join(str(it.numel()) for it in model[0].parameters())
    params, _ = peers.parameters(sizes)
    works = {name: contender(name, params) for name in ["pytorch", *FORMATS]}
    works |= {f"{name} in Rust": native_call(works[name], params) for name in FORMATS}
    works["f32 in Rust, unparked"] = native_call(works["f32"], params, parks=False)
    return works | {"pytorch's kernel": peers.fused(sizes), "deepspeed": peers.deepspeed(sizes)}


def training_step(model: Model, name: str) -> Work:
    (module, loss), step = model, contender(name, list(model[0].parameters()))

    def work() -> None:
        module.zero_grad()
        loss().backward()
        step()

    return work


def print_peak(model: str, name: str) -> None:
    work = training_step(MODELS[model](), name)
    for _ in range(2):
        work()
    print(f"{model}, {name}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["step", "train", "memory"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    flags = parser.parse_args()
    names = ["pytorch", *FORMATS]
    for model in flags.models:
        if flags.section == "memory":
            with torch.device("meta"):
                MODELS[model]()  # for its imports
            for name in names:
                child = multiprocessing.get_context("fork").Process(
                    None, print_peak, args=(model, name)
                )
                child.start()
                child.join()
            continue
        if flags.section == "step":
            with torch.device("meta"):
                shapes = MODELS[model]()
            works = steps(shapes)
        else:
            made = MODELS[model]()
            works = {name: training_step(made, name) for name in names}
        for threads in flags.threads:
            torch.set_num_threads(threads)
            # The policy fits in the cache, where a real run would keep it.
            medians = race(works, flags.seconds, 20 if model == "policy" else 1)
            figures = ", ".join(f"{name} {median:.4g}" for name, median in medians.items())
            print(f"{model}, {threads} threads, ms: {figures}", flush=True)


if __name__ == "__main__":
    main()

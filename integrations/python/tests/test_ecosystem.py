"""The optimizers among the other parts of PyTorch, and in Hugging Face's Trainer."""

import copy
import math
import multiprocessing
import warnings

import paceline.torch
import pytest
import torch
from helpers import assert_close, assert_same, ours, parameters, theirs, torch_threads, train
from paceline.torch._threads import SHARED_WEIGHTS
from torch.nn import Parameter
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook


def network():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def test_step_lr_halves_each_step():
    param = Parameter(torch.zeros(()))
    param.grad, seen = torch.ones(()), []
    optimizer = paceline.torch.SGD([param], lr=1)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
        seen.append(param.item())
    assert seen == [-1, -1.5, -1.75]


SCHEDULERS = {
    "OneCycleLR": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=13),
    "CyclicLR": lambda it: lr_scheduler.CyclicLR(it, 0.001, 0.1, 3),
    "CosineAnnealingLR": lambda it: lr_scheduler.CosineAnnealingLR(it, 6),
    "LambdaLR": lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 12),
    "ReduceLROnPlateau": lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=2),
    "SequentialLR": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it), lr_scheduler.ExponentialLR(it, 0.8)], [4]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam"])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers(schedule, name, rate):
    results = []
    for make in ours, theirs:
        optimizer = make(name, parameters(), lr=rate(0.01))
        scheduler = SCHEDULERS[schedule](optimizer)
        for step in range(12):
            params = train(optimizer, [step])
            scheduler.step(*[1.0] * (schedule == "ReduceLROnPlateau"))
        results.append(params)
    assert_close(*results)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_before_the_clip_and_skips_an_overflow(fused):
    inputs, results = torch.randn(6, 5, 4), []
    inputs[2] = math.inf
    for make, settings in (ours, {"max_grad_norm": 0.1, "fused": fused}), (theirs, {}):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = make("SGD", model.parameters(), **settings)
        for batch in inputs:
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            if make is theirs:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        results.append(model.state_dict())
    assert_close(*results)


def test_a_closure_runs_with_gradients_on():
    param = Parameter(torch.tensor(3.0))

    def closure():
        loss = param * param
        loss.backward()
        return loss

    with torch.no_grad():
        assert paceline.torch.SGD([param], lr=0.25).step(closure).item() == 9
    assert param.item() == 1.5


def test_each_hook_runs_once():
    calls, optimizer = [], ours("AdamW", parameters())
    theirs("AdamW", parameters())  # which wraps the `step` of our base class in the hooks too
    kinds = [
        f"{it}_{when}"
        for it in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    train(optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == kinds


def test_a_global_hook_runs_once_also_for_a_subclass():
    class Subclass(paceline.torch.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    calls = []
    with register_optimizer_step_post_hook(lambda it, *_: calls.append(type(it))):
        for cls in paceline.torch.AdamW, Subclass:
            train(cls(parameters()), [0])
    assert calls == [paceline.torch.AdamW, Subclass]


def test_the_profiler_sees_a_step():
    with torch.profiler.profile() as profile:
        train(ours("AdamW", parameters()), [0])
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}


def test_a_step_within_the_backward_pass():
    model, expected, inputs = network(), network(), torch.randn(5, 4)
    for param in model.parameters():
        optimizer = ours("AdamW", [param])
        param.register_post_accumulate_grad_hook(lambda _, it=optimizer: it.step())
    for each in model, expected:
        each(inputs).sum().backward()
    theirs("AdamW", expected.parameters()).step()
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_and_a_compiled_step(backend):
    inputs, results = torch.randn(3, 5, 4), []
    for make, compile in (
        (ours, lambda it: torch.compile(it, backend=backend)),
        (theirs, lambda it: it),
    ):
        model = network()
        optimizer = make("AdamW", model.parameters())
        forward, step = compile(model), compile(lambda it=optimizer: it.step())
        for batch in inputs:
            optimizer.zero_grad()
            forward(batch).square().mean().backward()
            step()
        results.append(model.state_dict())
    assert_close(*results)


def test_a_forking_data_loader():
    results, batches = [], torch.randn(4, 1)
    for workers in 0, 2:
        (param,) = parameters(shapes=[SHARED_WEIGHTS])
        optimizer = ours("AdamW", [param], max_grad_norm=1.0)
        forks = {"multiprocessing_context": "fork", "timeout": 120} if workers else {}
        loader = torch.utils.data.DataLoader(batches, num_workers=workers, **forks)
        with torch_threads(2):
            for _epoch in range(2):
                for batch in loader:
                    param.grad = param.detach() * batch.item()
                    optimizer.step()
        results.append(param)
    assert_same(*results)


def test_a_forked_child_steps_on_threads_of_its_own():
    optimizer = ours("AdamW", parameters(shapes=[SHARED_WEIGHTS]))
    with torch_threads(2):
        (param,) = train(optimizer, [0])
        param.share_memory_()
        expected = copy.deepcopy(optimizer)
        optimizer.step()
        child = multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
        child.start()
        child.join(120)
    assert child.exitcode == 0
    expected.param_groups[0]["params"][0].grad = param.grad
    expected.step()
    expected.step()
    assert_same(param, expected.param_groups[0]["params"][0])


def test_hugging_faces_trainer_trains_and_resumes(tmp_path):
    import transformers

    tokens = torch.randint(20, (16, 6))
    data = [{"input_ids": row, "labels": row} for row in tokens]

    def run(cls, resume=None, **settings):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2
        )
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, save_steps=3, per_device_train_batch_size=4, use_cpu=True
        )
        chosen = cls, {"lr": 0.01, "eps": 1e-4, **settings}
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizer_cls_and_kwargs=chosen
        )
        with warnings.catch_warnings(action="ignore"):
            trainer.train(resume_from_checkpoint=resume)
        assert type(trainer.optimizer.optimizer) is cls
        return model.state_dict()

    assert_close(run(paceline.torch.AdamW), run(torch.optim.AdamW))
    whole = run(paceline.torch.AdamW, moments="8bit")
    assert_same(run(paceline.torch.AdamW, str(tmp_path / "checkpoint-3"), moments="8bit"), whole)

"""What a step computes, and what it refuses."""

import inspect
import math
import os
import sys
import threading
import warnings
from pathlib import Path

import paceline
import paceline.torch
import pytest
import torch
from helpers import (
    FORMATS,
    IN_PYTORCH,
    RULES,
    assert_close,
    assert_same,
    copies,
    ours,
    parameters,
    theirs,
    torch_threads,
    train,
)
from paceline.torch._threads import SHARED_WEIGHTS
from torch.nn import Parameter

LARGE = [(SHARED_WEIGHTS + 5,), (300, 70)]


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_arguments_and_defaults_are_pytorchs(name):
    classes = getattr(paceline.torch, name), getattr(torch.optim, name)
    actual, expected = (cls(parameters()).defaults for cls in classes)
    assert actual == {**expected, "moments": "f32"}
    actual, expected = (list(inspect.signature(cls).parameters) for cls in classes)
    assert actual == [*expected, "max_grad_norm", "moments", "nonfinite"]


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_a_clip_spans_groups_as_clip_grad_norm_does(name):
    def groups():
        first, *rest = parameters()
        return [{"params": [first], "lr": 0.1, "weight_decay": 0.1}, {"params": rest}]

    norms, optimizer = [], ours(name, groups(), max_grad_norm=0.5)
    expected = train(
        theirs(name, groups()),
        range(10),
        lambda params: norms.append(torch.nn.utils.clip_grad_norm_(params, 0.5).item()),
    )
    assert_close(train(optimizer, range(10)), expected)
    assert optimizer.grad_norm == pytest.approx(norms[-1])


def test_lion_follows_its_formula():
    params = parameters()
    expected, means = [it.detach().clone() for it in params], [0.0] * len(params)

    def formula(params):
        for index, param in enumerate(params):
            direction = (0.9 * means[index] + 0.1 * param.grad).sign()
            expected[index] = expected[index] * (1 - 1e-4 * 0.5) - 1e-4 * direction
            means[index] = 0.99 * means[index] + 0.01 * param.grad

    train(paceline.torch.Lion(params, weight_decay=0.5), range(10), formula)
    assert_close(params, expected)


@pytest.mark.parametrize("name", RULES)
def test_a_parameter_with_no_gradient_is_unchanged_and_gets_no_state(name):
    used, unused = parameters(shapes=[3, 3])
    frozen = Parameter(torch.arange(3), requires_grad=False)
    before = unused.detach().clone()
    optimizer = ours(name, [used, unused, frozen], weight_decay=0.1)
    optimizer.step()
    used.grad = torch.ones(3)
    optimizer.step()
    assert list(map(id, optimizer.state)) == [id(used)]
    assert_same([unused, frozen], [before, torch.arange(3)])


@pytest.mark.parametrize("moments", FORMATS)
def test_the_bits_do_not_depend_on_the_threads(moments):
    results = []
    for count in 1, 2, 3:
        with torch_threads(count):
            optimizer = ours("AdamW", parameters(shapes=LARGE), max_grad_norm=1, moments=moments)
            results.append(train(optimizer, range(2)))
    assert_same(results[1:], [results[0]] * 2)


def helper_threads():
    return sum("helper" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads Linux's list of threads")
def test_a_large_step_has_as_many_threads_as_pytorch():
    optimizer = ours("AdamW", parameters(shapes=LARGE))
    with torch_threads(4):
        for step in range(100):
            train(optimizer, [step])
            if helper_threads() == 3:  # each names itself once it runs
                break
    assert helper_threads() == 3


def test_other_threads_run_during_a_step():
    optimizer = ours("AdamW", parameters(shapes=LARGE))
    train(optimizer, [0])
    (binding, *_), seen, go = optimizer._bindings.values(), [], threading.Event()
    entry = (
        binding.native,
        paceline._native.Rule("AdamW", {"lr": 0.1}),
        binding.param.grad.data_ptr(),
        0,
    )
    thread = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the GIL changes hands only when it is released
    try:
        go.set()
        for _ in range(5000):
            paceline._native.run_step([entry], paceline.torch._threads.ALONE, None, False, None)
            if seen:
                break
        assert seen
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("settings", [{"max_grad_norm": 1.0}, {"nonfinite": "skip"}])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_skips_the_step_warns_once_and_is_counted(settings, bad):
    optimizer = ours("AdamW", parameters(), **settings)

    def spoil(params):
        params[1].grad[3] = bad

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, [9], spoil)
        assert not optimizer.state
        train(optimizer, [0])
        train(optimizer, [9], spoil)
    assert math.isnan(optimizer.grad_norm) and optimizer.skipped_steps == 2
    assert ["parameter 1 of group 0" in str(it.message) for it in caught] == [True]
    assert caught[0].filename.endswith("helpers.py")
    expected = train(ours("AdamW", parameters(), **settings), range(2))
    assert_same(train(optimizer, [1]), expected)


def test_raising_is_an_option_and_no_check_is_the_default():
    (param,) = parameters(shapes=[3])
    before, param.grad = param.detach().clone(), torch.full([3], math.nan)
    with pytest.raises(paceline.NonFiniteError, match='"fc.bias"'):
        paceline.torch.SGD([("fc.bias", param)], nonfinite="raise").step()
    assert_same(param, before)
    optimizer = paceline.torch.SGD([param])
    optimizer.step()
    assert param.isnan().all() and optimizer.grad_norm is None


def test_an_infinite_limit_measures_and_does_not_clip():
    param = Parameter(torch.zeros(2))
    param.grad = torch.tensor([3.0, 4.0])
    optimizer = paceline.torch.SGD([param], lr=1, max_grad_norm=math.inf)
    optimizer.step()
    assert (param.tolist(), optimizer.grad_norm) == ([-3, -4], 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_grad_norm": 0}, "clip"),
        ({"max_grad_norm": math.nan}, "clip"),
        ({"moments": "4bit"}, "moments"),
        ({"nonfinite": "ignore"}, "nonfinite"),
        ({"momentum": 1.5}, "momentum"),
        ({"differentiable": True}, "autograd"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(paceline.InvalidError, match=message):
        paceline.torch.SGD(parameters(), **settings)


def test_a_group_cannot_have_its_own_clip():
    optimizer = ours("AdamW", parameters())
    with pytest.raises(paceline.InvalidError, match="spans all groups"):
        optimizer.add_param_group({"params": parameters(), "max_grad_norm": 1.0})
    assert len(optimizer.param_groups) == 1


def test_a_bad_setting_in_a_later_group_changes_no_earlier_one():
    params = parameters()
    before = copies(params)
    optimizer = ours("AdamW", [{"params": params[:1]}, {"params": params[1:]}])
    optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(paceline.InvalidError, match="learning rate"):
        train(optimizer, [0])
    assert_same(params, before)
    assert not optimizer.state


def test_autograd_notices_a_step():
    (param,) = parameters(shapes=[3])
    loss = (param * param).sum()
    train(ours("AdamW", [param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_in_inference_mode_leaves_usable_state():
    optimizer = ours("AdamW", parameters())
    with torch.inference_mode():
        train(optimizer, range(2))
    assert_close(train(optimizer, [2]), train(theirs("AdamW", parameters()), range(3)))


def test_small_updates_add_up_in_half_precision():
    for dtype in torch.bfloat16, torch.float16:
        param = Parameter(torch.ones(4, dtype=dtype))
        param.grad = torch.zeros_like(param)
        optimizer = paceline.torch.AdamW([param], lr=1e-3, weight_decay=0.1)
        for _ in range(1000):
            optimizer.step()
        assert param.tolist() == pytest.approx([0.905] * 4, abs=0.003)

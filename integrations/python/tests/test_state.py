"""Saving, loading and converting state."""

import copy
import io
import pickle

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
    params_of,
    theirs,
    train,
)
from torch.nn import Parameter


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def successor(make, name, optimizer, **settings):
    loaded = make(name, copies(params_of(optimizer)), **settings)
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    return loaded


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_state_passes_to_pytorchs_class_and_back(name):
    optimizer = ours(name, parameters())
    for make, steps in (theirs, range(3)), (ours, range(3, 6)):
        train(optimizer, steps)
        optimizer = successor(make, name, optimizer)
    assert_close(train(optimizer, range(6, 9)), train(theirs(name, parameters()), range(9)))


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_state_that_began_in_pytorchs_class_continues(name):
    optimizer = theirs(name, parameters())
    train(optimizer, range(3))
    assert_close(
        train(successor(ours, name, optimizer), range(3, 6)), train(optimizer, range(3, 6))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moments", FORMATS)
@pytest.mark.parametrize("name", RULES)
def test_every_format_resumes_to_the_same_bits(name, moments, dtype):
    optimizer = ours(name, parameters(dtype), moments=moments, max_grad_norm=1.0)
    train(optimizer, range(3))
    resumed = [
        successor(ours, name, optimizer, max_grad_norm=1.0),
        copy.deepcopy(optimizer),
        pickle.loads(pickle.dumps(optimizer)),
    ]
    expected = train(optimizer, range(3, 6))
    for other in resumed:
        assert_same(train(other, range(3, 6)), expected)
        assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(("moments", "size"), [("f32", 8), ("16bit", 4), ("8bit", 2 + 2 / 128)])
def test_compact_moments_take_less_memory(moments, size):
    optimizer = ours("AdamW", parameters(shapes=[1280]), moments=moments)
    state = optimizer.state[train(optimizer, [0])[0]]
    assert sum(it.nbytes for it in state.values()) == 1280 * size + 4


def test_a_bf16_master_survives_a_state_dict():
    param = Parameter(torch.ones(1, dtype=torch.bfloat16))
    param.grad = -torch.ones_like(param)
    optimizer = paceline.torch.SGD([param], lr=0.001)
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    bits = (param.detach().view(torch.int16).int() << 16) + optimizer.state[param]["residual"]
    assert (param.item(), bits.view(torch.float32).item()) == (1, pytest.approx(1.001))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_state_passes_through_pytorchs_class(dtype):
    optimizer = ours("AdamW", parameters(dtype))
    train(optimizer, range(3))
    returned = successor(ours, "AdamW", successor(theirs, "AdamW", optimizer))
    assert_close(train(returned, [3]), train(optimizer, [3]), 0.01)


def test_the_latest_rate_is_the_one_that_is_saved():
    optimizer = ours("AdamW", parameters())
    train(optimizer, [0])
    optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 1e-5
    assert successor(ours, "AdamW", optimizer).param_groups[0]["lr"] == 1e-5


@pytest.mark.parametrize(("moments", "error"), [("16bit", 2**-7), ("8bit", 2**-3)])
def test_moments_convert_from_pytorchs_and_back(moments, error):
    params = parameters(shapes=[(3, 5, 4, 7)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    original = theirs("AdamW", params)
    train(original, range(3))
    compact = successor(ours, "AdamW", original, moments=moments)
    assert not compact.state_dict()["state"][0]["exp_avg"].is_floating_point()
    compact.param_groups[0]["moments"] = "f32"
    actual, expected = (it.state_dict()["state"] for it in (compact, original))
    torch.testing.assert_close(actual, expected, rtol=error, atol=1e-5)


def test_8_bit_state_loads_into_another_layout():
    params = parameters(shapes=[(3, 5, 4, 70)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    saved = ours("AdamW", params, moments="8bit")
    train(saved, range(3), lambda params: params[0].grad.mul_(torch.logspace(0, 3, 70)))
    loaded = ours("AdamW", [Parameter(params[0].detach().contiguous())])
    loaded.load_state_dict(saved.state_dict())
    for optimizer in saved, loaded:
        optimizer.param_groups[0]["moments"] = "f32"
    actual, expected = (it.state_dict()["state"] for it in (loaded, saved))
    torch.testing.assert_close(actual, expected, rtol=2**-3, atol=0.1)


def test_each_group_has_its_own_format():
    first, second = parameters(shapes=[3, 3])
    groups = [{"params": [first], "moments": "f32"}, {"params": [second]}]
    optimizer = ours("AdamW", groups, moments="8bit")
    dtypes = [optimizer.state[it]["exp_avg"].dtype for it in train(optimizer, [0])]
    assert dtypes == [torch.float32, torch.uint8]


def test_state_of_another_model_is_refused_and_changes_nothing():
    other, optimizer = (ours("AdamW", parameters(shapes=[size])) for size in (3, 4))
    other.param_groups[0]["lr"] = 1
    train(other, [0])
    train(optimizer, [0])
    with pytest.raises(paceline.InvalidError, match=r"shape \(3,\), expected \(4,\)"):
        optimizer.load_state_dict(other.state_dict())
    assert_same(train(optimizer, [1]), train(ours("AdamW", parameters(shapes=[4])), range(2)))


def test_adagrad_shares_its_sums():
    optimizer = ours("Adagrad", parameters(shapes=[3]))
    optimizer.share_memory()
    assert optimizer.state[train(optimizer, [0])[0]]["sum"].is_shared()

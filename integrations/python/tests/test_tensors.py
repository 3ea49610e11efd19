"""Types, layouts and addresses."""

import paceline
import pytest
import torch
from helpers import (
    FORMATS,
    IN_PYTORCH,
    assert_close,
    assert_same,
    copies,
    ours,
    parameters,
    random,
    theirs,
    train,
)
from torch.nn import Parameter


def misaligned(values):
    memory = bytearray(values.nbytes + 1)
    return torch.frombuffer(memory, dtype=values.dtype, offset=1).view(values.shape).copy_(values)


def with_gaps(values):
    return values.new_zeros(*values.shape, 2)[..., 0].copy_(values)


LAYOUTS = {
    "contiguous": torch.clone,
    "channels last": lambda it: it.contiguous(memory_format=torch.channels_last),
    "transposed": lambda it: it.transpose(0, 3).contiguous().transpose(0, 3),
    "with gaps": with_gaps,
    "misaligned": misaligned,
    "offset": lambda it: it.new_zeros(it.numel() + 1)[1:].view(it.shape).copy_(it),
    "negated": lambda it: torch._neg_view(-it),
}
SHAPE = (3, 5, 4, 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_weights_and_gradient_gives_the_same_bits(layout, dtype):
    expected = train(ours("AdamW", parameters(dtype, [SHAPE])), range(3))
    for gradient_layout in LAYOUTS.values():

        def relay(params, gradient_layout=gradient_layout):
            params[0].grad = gradient_layout(params[0].grad)

        param = Parameter(LAYOUTS[layout](random(SHAPE, 0).to(dtype)))
        assert_same(train(ours("AdamW", [param]), range(3), relay), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", IN_PYTORCH)
def test_half_precision_weights_follow_a_float32_master(name, dtype):
    def round_gradients(params):
        for param in params:
            param.grad = param.grad.to(dtype).float()

    params = parameters(dtype)
    masters = [Parameter(it.detach().float()) for it in params]
    train(ours(name, params), range(20))
    train(theirs(name, masters), range(20), round_gradients)
    assert_close([it.float() for it in params], masters, torch.finfo(dtype).eps * 0.51)


@pytest.mark.parametrize("moments", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_that_is_replaced_between_steps_is_followed(layout, moments):
    expected = train(theirs("AdamW", parameters(shapes=[SHAPE])), range(6))
    (param,) = parameters(shapes=[SHAPE])
    optimizer = ours("AdamW", [param], moments=moments)
    train(optimizer, range(3))
    old = param.data
    kept, param.data = old.clone(), LAYOUTS[layout](old.clone())
    train(optimizer, range(3, 6))
    assert_close([param], expected, {"f32": 1e-5, "16bit": 5e-4, "8bit": 5e-3}[moments])
    assert_same(old, kept)


def test_a_resumed_run_has_moved_misaligned_weights_before_its_first_forward_pass():
    saved, loaded = (ours("AdamW", [Parameter(misaligned(random(9, 0)))]) for _ in range(2))
    train(saved, [0])
    loaded.load_state_dict(saved.state_dict())
    assert [it.param_groups[0]["params"][0].data_ptr() % 4 for it in (saved, loaded)] == [0, 0]


def test_a_model_can_change_its_type_between_steps():
    (param,) = parameters(shapes=[50])
    optimizer = ours("AdamW", [param])
    for step, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32]):
        param.grad, param.data = None, param.data.to(dtype)
        train(optimizer, [step])
    assert_close([param], train(theirs("AdamW", parameters(shapes=[50])), range(3)), 0.01)
    assert set(optimizer.state[param]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_the_user_overwrites_stay_so(dtype):
    optimizer = ours("AdamW", parameters(dtype, [50]))
    (param,) = train(optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0
    for value in 0.0, 100.0:
        param.data.fill_(value)
        assert train(optimizer, [3])[0].tolist() == [value] * 50


def stepped(*values, gradient=torch.ones_like):
    params = [it if isinstance(it, Parameter) else Parameter(it) for it in values]
    for param in params:
        param.grad = gradient(param)
    ours("SGD", params, lr=1).step()
    return params


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.ones(3, dtype=torch.float64), "float64"),
        (torch.ones(3, dtype=torch.complex64), "complex64"),
        (torch.ones(3).to_sparse(), "sparse"),
        (torch.ones(3, device="meta"), "on meta.*CPUOffloadPolicy"),
    ],
)
def test_what_has_no_fast_path_gets_a_clear_error(values, message):
    good = Parameter(torch.zeros(3))
    with pytest.raises(paceline.UnsupportedTensorError, match=message):
        stepped(good, values, gradient=lambda it: it.detach().clone() + it.detach())
    assert not good.any()


def test_a_sparse_gradient_gets_a_clear_error():
    with pytest.raises(paceline.UnsupportedTensorError, match=r"gradient .* sparse"):
        stepped(torch.zeros(3), gradient=lambda it: torch.ones(3).to_sparse())


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "views",
    [
        lambda base: [Parameter(base)] * 2,
        lambda base: [base[:8], base[7:]],
        lambda base: [base[::2], base[::3]],
        lambda base: [base[:4], base[::3]],
        lambda base: [base[:1].expand(4)],
        lambda base: [base.unfold(0, 4, 2)],
    ],
)
def test_overlapping_parameters_are_refused(views):
    base = torch.zeros(12)
    with pytest.raises(paceline.InvalidError, match="overlap"):
        stepped(*views(base))
    assert not base.any()


def test_interleaved_parameters_and_a_shared_gradient_are_accepted():
    base, shared = torch.zeros(12), torch.ones(6)
    stepped(base[::2], base[1::2], gradient=lambda _: shared)
    assert base.tolist() == [-1] * 12


def test_a_gradient_that_is_the_weights_is_refused():
    with pytest.raises(paceline.InvalidError, match="overlap"):
        stepped(torch.ones(3), gradient=lambda it: it.data)


def free_a_gradient_at_an_offset(param, state):
    param.grad = torch.ones(16 + param.numel())[16:].view_as(param)
    param.grad.untyped_storage().resize_(0)


MISUSES = {
    "smaller weights": lambda param, state: setattr(param, "data", param.data[:2]),
    "smaller gradient": lambda param, state: setattr(param.grad, "data", torch.ones(2)),
    "freed weights": lambda param, state: param.untyped_storage().resize_(0),
    "freed gradient": lambda param, state: param.grad.untyped_storage().resize_(0),
    "freed gradient at an offset": free_a_gradient_at_an_offset,
    "freed moment": lambda param, state: state["exp_avg"].untyped_storage().resize_(0),
    "resized moment": lambda param, state: state["exp_avg"].resize_(2),
    "smaller moment": lambda param, state: state.update(exp_avg=torch.ones(2)),
    "moment of text": lambda param, state: state.update(exp_avg="none"),
    "aliased moments": lambda param, state: state.update(exp_avg=state["exp_avg_sq"]),
    "codes with no scales": lambda param, state: state.update(exp_avg=param.detach().byte()),
    "negative step": lambda param, state: state["step"].fill_(-1),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_between_steps_is_an_error_and_no_crash(misuse):
    optimizer = ours("AdamW", parameters(shapes=[100_000]))
    (param,) = train(optimizer, [0])
    param.grad = param.grad.clone()
    MISUSES[misuse](param, optimizer.state[param])
    with pytest.raises(paceline.InvalidError):
        optimizer.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, state: state["exp_avg"].zero_(),
        lambda optimizer, state: state["step"].fill_(100),
        lambda optimizer, state: state.update(step=torch.tensor(7.0, dtype=torch.float64)),
        lambda optimizer, state: state.update(exp_avg=with_gaps(state["exp_avg"] * 2)),
        lambda optimizer, state: state["exp_avg"].share_memory_(),
        lambda optimizer, state: state.clear(),
        lambda optimizer, state: optimizer.state.clear(),
    ],
)
def test_state_that_the_user_changes_is_used(change):
    results, params = [], parameters()
    for make in ours, theirs:
        optimizer = make("AdamW", copies(params))
        change(optimizer, optimizer.state[train(optimizer, range(3))[0]])
        results.append(train(optimizer, range(3, 6)))
    assert_close(*results)

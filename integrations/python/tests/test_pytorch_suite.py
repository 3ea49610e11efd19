"""The inputs and error cases that PyTorch tests its own optimizers with.

Exclusions, which docs/python.md explains: the optimizers in `LACKING`, inputs for GPUs, and
`differentiable=True`, which is refused.
"""

import copy

import paceline
import paceline.torch
import pytest
import torch
from helpers import IN_PYTORCH, assert_close, parameters, train
from torch.testing._internal import common_optimizers

LACKING = {"Adadelta", "Adafactor", "Adamax", "ASGD", "LBFGS", "Muon", "Rprop", "SparseAdam"}
INFOS = {info.optim_cls.__name__: info for info in common_optimizers.optim_db}


def test_every_exclusion_is_listed():
    assert INFOS.keys() - LACKING == set(IN_PYTORCH)


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_inputs(name):
    inputs = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", torch.float32, INFOS[name]
    )
    # What only a GPU's inputs have: rates and betas as tensors.
    inputs += INFOS[name].optim_inputs_func("cuda")
    assert len(inputs) > 10
    for given in inputs:
        ours, theirs = (getattr(module, name) for module in (paceline.torch, torch.optim))
        if given.kwargs.get("differentiable"):
            with pytest.raises(paceline.InvalidError, match="autograd"):
                ours(parameters(), **given.kwargs)
            continue
        plain = {key: it for key, it in copy.deepcopy(given.kwargs).items() if key != "capturable"}
        actual, expected = ours(parameters(), **given.kwargs), theirs(parameters(), **plain)
        assert_close(train(actual, range(8)), train(expected, range(8)))
        for index, state in expected.state_dict()["state"].items():
            assert_close({key: actual.state_dict()["state"][index][key] for key in state}, state)


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_error_cases(name):
    cases = INFOS[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) > 5
    for case in cases:
        given = case.optimizer_error_input
        params = parameters() if given.params is None else given.params
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            getattr(paceline.torch, name)(params, **given.kwargs).step()

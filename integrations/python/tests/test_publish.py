"""Publishers and followers of modules."""

import copy
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import paceline
import pytest
import torch
from paceline.torch import Follower, Publisher, store_from
from torch import nn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="publishing needs Linux")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield path


def net():
    """It has buffers of floats and integers, a tie, an empty tensor and one that is not dense."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("mask", (torch.rand(2, 3) > 0.5).t())
    return model


def train(model):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def mapped_from(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split("-")[0] for line in lines if folder in line]


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_followed_model_keeps_its_version_until_it_is_refreshed(folder):
    learner, actor = net(), net()
    with Publisher("m", learner, folder=folder) as publisher:
        follower, early = Follower("m", actor, folder=folder), actor.state_dict()
        for version in range(3, 30, 3):
            held = copy.deepcopy(learner)
            for _ in range(3):
                train(learner)
                newest = publisher.publish()
            assert_same(actor, held)
            assert follower.refresh() == newest == follower.version == version
            assert_same(actor, learner)
            assert torch.equal(early["0.weight"], learner[0].weight)
        assert f"{actor[0].weight.data_ptr() // 4096 * 4096:x}" in mapped_from(folder)
        assert actor[2].weight is actor[0].weight and follower.is_publisher_alive()
    assert os.listdir(folder) == [] and not follower.is_publisher_alive()
    assert follower.refresh() == 27
    assert_same(actor, learner)


@pytest.mark.parametrize(
    "write",
    [
        train,
        lambda model: model[0].weight.data.zero_(),
        lambda model: model[0].bias.detach().numpy().fill(7),
        lambda model: model.load_state_dict(net().state_dict()),
        lambda model: setattr(model[1], "running_mean", torch.ones(4)),
        lambda model: model.double().float()[0].bias.data.add_(1),
    ],
)
def test_a_write_stays_private_and_goes_with_its_version(folder, write):
    learner, writer, reader = net(), net(), net()
    publisher = Publisher("m", learner, folder=folder)
    followers = [Follower("m", model, folder=folder) for model in (writer, reader)]
    for _ in range(4):
        write(writer)
        assert_same(reader, learner)
        train(learner)
        version = publisher.publish()
        assert [follower.refresh() for follower in followers] == [version, version]
        assert_same(writer, learner)


def test_a_model_outlives_its_follower_whether_that_is_dropped_or_closed(folder):
    learner, dropped, closed = net(), net(), net()
    publisher = Publisher("m", learner, max_followers=2, folder=folder)
    first = copy.deepcopy(learner)
    Follower("m", dropped, folder=folder)
    follower = Follower("m", closed, folder=folder)
    with follower, pytest.raises(paceline.PublishError, match="max_followers"):
        Follower("m", net(), folder=folder)
    gc.collect()
    Follower("m", net(), folder=folder)
    for _ in range(4):
        train(learner)
        publisher.publish()
    assert_same(dropped, first)
    assert_same(closed, first)
    with pytest.raises(paceline.InvalidError, match="closed"):
        follower.refresh()


def test_a_backward_pass_through_an_old_version_is_an_error(folder):
    learner, actor = net(), net()
    publisher = Publisher("m", learner, folder=folder)
    follower, loss = Follower("m", actor, folder=folder), actor(torch.randn(8, 4)).sum()
    publisher.publish()
    with torch.inference_mode():
        follower.refresh()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    train(actor)


def test_bf16_and_what_is_refused(folder):
    learner, actor = net(), net()
    with pytest.raises(paceline.WaitTimeoutError, match="150ms"):
        Follower("m", actor, timeout=0.15, folder=folder)
    publisher = Publisher("m", learner, dtype=torch.bfloat16, folder=folder)
    with pytest.raises(paceline.PublishError, match="live publisher"):
        Publisher("m", learner, folder=folder)
    with pytest.raises(paceline.PublishError, match="published as bfloat16"):
        Follower("m", actor, folder=folder)
    with pytest.raises(paceline.PublishError, match="'0.bias' is not in the model"):
        Follower("m", nn.Linear(4, 4), folder=folder)
    with pytest.raises(paceline.UnsupportedTensorError, match="CPU"):
        meta = net().bfloat16()
        meta.mask = meta.mask.to("meta")
        Follower("m", meta, folder=folder)
    with pytest.raises(paceline.InvalidError, match="complex64"):
        Publisher("c", nn.Linear(1, 1, dtype=torch.complex64), folder=folder)

    follower = Follower("m", actor.bfloat16(), folder=folder)
    assert_same(actor, copy.deepcopy(learner).bfloat16())
    learner[1].running_mean = torch.zeros(1)
    with pytest.raises(paceline.InvalidError, match="running_mean"):
        publisher.publish()
    assert follower.refresh() == 0
    with pytest.raises(paceline.PublishError, match="no store"):
        follower.push()


def test_gradients_go_back_to_a_published_store_once(folder):
    model = nn.Linear(1, 1)
    store = store_from(model, paceline.Rule("SGD", lr=1.0))
    with paceline.Publication("m", store, folder=folder):
        follower, before = Follower("m", model, folder=folder), model.weight.detach().clone()
        model.weight.grad = torch.full((1, 1), 2.0)
        assert follower.push(keys=[(0, 1)]).version == 1 and follower.push(keys=[(0, 1)]) is None
        with pytest.raises(paceline.StaleError):
            follower.push(max_staleness=0)
        assert follower.wait_newer() == 1
        assert torch.equal(model.weight, before - 2)


def test_a_wait_answers_ctrl_c(folder):
    publisher = Publisher("m", net(), folder=folder)
    follower = Follower("m", net(), folder=folder)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        follower.wait_newer(3600)
    publisher.close()
    with pytest.raises(paceline.PublishError, match="ended"):
        follower.wait_newer(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_follower_goes_on_after_its_publisher_is_killed_and_in_a_fork(folder):
    def fill(value):
        model = nn.Linear(4, 4)
        model.bias.data.fill_(value)
        return model

    if (child := os.fork()) == 0:
        try:
            with Publisher("m", fill(1), folder=folder):
                signal.pause()
        finally:
            os._exit(1)
    actor = fill(0)
    follower = Follower("m", actor, folder=folder)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert (follower.refresh(), actor.bias[0], follower.is_publisher_alive()) == (0, 1, False)

    publisher = Publisher("m", fill(2), folder=folder)
    assert (follower.refresh(), actor.bias[0]) == (0, 2)
    if (child := os.fork()) == 0:
        try:
            publisher.close()
            os._exit(int(follower.refresh() != 0 or actor.bias[0] != 2))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert publisher.publish() == follower.refresh() == 1


def test_the_guides_snippet_runs():
    guide = (Path(__file__).parents[3] / "docs" / "publish.md").read_text("utf-8")
    exec(guide.split("```python\n")[1].split("```")[0], {})  # noqa: S102


@pytest.mark.slow
def test_the_example_learns_cartpole_and_survives_a_killed_actor():
    example = Path(__file__).parent.parent / "examples" / "cartpole.py"
    text = subprocess.run(
        [sys.executable, example], check=True, capture_output=True
    ).stdout.decode()
    assert "an actor has died; 2 go on" in text and "p99.9" in text and "solved" in text

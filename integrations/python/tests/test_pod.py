"""Pods, over arrays and over modules."""

import copy
import os
import signal
import threading

import numpy as np
import paceline
import paceline.torch
import pytest
import torch
from helpers import assert_close, assert_same, random
from paceline import Folder, Pod, Rule, Shards, Store


def counter():
    return Store({"w": 0.0, "samples": 0}, Rule("SGD", lr=1.0))


def count(lease):
    lease.gradient("w", -1.0)
    lease.increment("samples", len(lease.batch.samples))
    lease.figure("epoch", lease.batch.epoch)


def work(worker):
    for lease in worker:
        count(lease)


def shards(**settings):
    return Shards(50, **{"batch_size": 4, "epochs": 2, "workers": 3, **settings})


MODES = ["async", ("sync", 4), ("quorum", 2), ("bulk", 3), ("stale", 1)]


@pytest.mark.parametrize("mode", MODES)
def test_each_sample_counts_once_although_a_worker_raises(mode):
    once = threading.Lock()

    def failing(worker):
        for lease in worker:
            count(lease)
            if lease.batch.number == 5 and once.acquire(blocking=False):
                raise ValueError("a bad file")

    pod = Pod(counter(), shards(), mode=mode)
    with pytest.warns(RuntimeWarning, match="a bad file"):
        pod.run(failing)
    assert (pod.store.snapshot()["samples"], pod.epoch, len(pod.failures)) == (100, 2, 1)
    assert (pod.store.version == 26) == (mode in ("async", ("stale", 1)))


@pytest.mark.filterwarnings("ignore:worker . failed")
@pytest.mark.parametrize(("error", "failures"), [(ValueError, 3), (MemoryError, 1)])
def test_a_run_that_fails_raises_with_the_cause(error, failures):
    def failing(worker):
        raise error("always")

    pod = Pod(counter(), shards(workers=1), failure_limit=2)
    with pytest.raises(paceline.PodError) as raised:
        pod.run(failing)
    assert (type(raised.value.__cause__), len(pod.failures)) == (error, failures)


@pytest.mark.filterwarnings("ignore")
def test_a_non_finite_batch_stops_the_run_unless_it_is_skipped():
    def spoiling(worker):
        for lease in worker:
            lease.gradient("w", np.nan if lease.batch.number == 3 else -1.0)

    with pytest.raises(paceline.PodError, match="batch 3"):
        Pod(counter(), shards()).run(spoiling)
    pod = Pod(counter(), shards(), skip_refused=True)
    pod.run(spoiling)
    assert pod.store.snapshot()["w"] == 25


@pytest.mark.filterwarnings("ignore")
def test_a_worker_that_hangs_is_left_behind():
    once, release = threading.Lock(), threading.Event()

    def hanging(worker):
        for lease in worker:
            count(lease)
            if once.acquire(blocking=False):
                release.wait(600)

    pod = Pod(counter(), shards(lease_timeout=1.0), failure_limit=100)
    pod.run(hanging)
    release.set()
    assert pod.store.snapshot()["samples"] == 100


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_a_sigterm_with_its_handler_saves_and_the_run_resumes(stop, tmp_path):
    def interrupted(worker):
        for lease in worker:
            count(lease)
            if lease.batch.number == 5:
                os.kill(os.getpid(), stop)

    previous = signal.signal(stop, signal.default_int_handler)
    first = Pod(counter(), shards(epochs=10**6), checkpoints=tmp_path)
    try:
        with pytest.raises(KeyboardInterrupt):
            first.run(interrupted)
    finally:
        signal.signal(stop, previous)
    second = Pod(counter(), shards(epochs=first.epoch + 3), checkpoints=Folder(tmp_path))
    assert second.batches_done == first.batches_done > 0
    second.run(work)
    assert second.store.snapshot()["samples"] == 50 * second.epoch


def test_the_hook_sees_each_epoch_keeps_the_best_and_stops(tmp_path):
    seen = []

    def hook(at):
        seen.append((at.epoch, int(at.snapshot["samples"]), at.pod.figures))
        at.pod.set_metadata("last", str(at.epoch))
        if at.epoch == 1:
            at.keep_as_best()
        if at.epoch == 2:
            at.stop()

    Pod(counter(), shards(epochs=9), hook=hook, checkpoints=tmp_path).run(work)
    assert seen == [(1, 50, {"epoch": 0}), (2, 100, {"epoch": 1})]
    assert Store(tmp_path / "best.safetensors").snapshot()["samples"] == 50
    with Pod(counter(), shards(epochs=9), checkpoints=tmp_path) as resumed:
        assert resumed.metadata("last") == "2" and resumed.save().exists()


def test_a_hook_every_few_steps_that_raises_stops_the_run():
    def hook(at):
        raise KeyError(at.snapshot.version)

    with pytest.raises(paceline.PodError, match="hook") as raised:
        Pod(counter(), shards(), mode=("sync", 2), hook=hook, hook_steps=3).run(work)
    assert raised.value.__cause__.args == (3,)


def test_misuse_of_a_worker_is_an_error():
    with Pod(counter(), shards(workers=1)) as pod, pod.join(0) as worker:
        with pytest.raises(paceline.InvalidError, match="rank 0"):
            pod.join(0)
        for lease in worker:
            with pytest.raises(paceline.InvalidError, match="in a loop already"):
                work(worker)
            with pytest.raises(paceline.InvalidError, match="shape"):
                lease.gradient("w", [1.0, 2.0])
            count(lease)
            break
        with pytest.raises(paceline.InvalidError, match="has ended"):
            count(lease)
        work(worker)
    with pytest.raises(paceline.InvalidError, match="closed"):
        work(worker)
    assert pod.store.snapshot()["samples"] == 100


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused, self.fixed = (torch.nn.Linear(4, 4) for _ in range(4))
        self.norm, self.tied.weight = torch.nn.BatchNorm1d(4), self.first.weight
        self.fixed.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("largest", torch.zeros(4, dtype=torch.int32))

    def forward(self, inputs):
        self.largest = inputs.argmax(0).int()
        return (self.tied(self.first(self.norm(self.fixed(inputs))).tanh()) - 1).square().mean()


DATA = random((48, 4), 0)


def trained_in_a_pod(model, workers, slots):
    def train(worker):
        replica = copy.deepcopy(model)
        for lease in paceline.torch.leases(worker, replica):
            replica(DATA[lease.batch.samples]).backward()

    store = paceline.torch.store_from(model, Rule("AdamW", lr=0.01, weight_decay=0.5))
    in_order = Shards(48, batch_size=8, epochs=2, workers=workers, shuffle=False)
    Pod(store, in_order, mode=("sync", slots)).run(train)
    result = copy.deepcopy(model)
    paceline.torch.load_snapshot(result, store.snapshot())
    return result.state_dict()


def test_a_module_trains_in_a_pod_as_it_does_alone():
    model = Network()
    actual, unused = trained_in_a_pod(model, 2, 1), model.unused.weight.clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    for batch in DATA.split(8) * 2:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    assert_close(actual, model.state_dict())
    assert_same(actual["unused.weight"], unused)


def test_in_sync_a_modules_bits_do_not_depend_on_the_workers():
    model = Network()
    alone = trained_in_a_pod(model, 1, 3)
    assert_same(trained_in_a_pod(model, 3, 3), alone)
    assert alone["norm.num_batches_tracked"] == 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_snapshot_loads_whole_or_not_at_all(dtype):
    source, same, other = (torch.nn.Linear(2, 3, dtype=dtype) for _ in range(3))
    snapshot = paceline.torch.store_from(source, Rule("SGD", lr=1)).snapshot()
    paceline.torch.load_snapshot(same, snapshot)
    assert_same(same.state_dict(), source.state_dict())
    other.bias = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(paceline.InvalidError, match="bias"):
        paceline.torch.load_snapshot(other, snapshot)
    assert not torch.equal(other.weight, source.weight)

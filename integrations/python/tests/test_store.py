"""Stores, snapshots, checkpoints and shards."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paceline
import pytest
import torch
from paceline import Folder, Rule, Schedule, Shards, Store
from safetensors.torch import load_file

SGD = Rule("SGD", lr=1.0)


def store_of(optimizer=SGD, **settings):
    return Store({"w": np.zeros((2, 3)), "bias": [1.0], "count": 0}, optimizer, **settings)


def test_importing_needs_no_torch():
    script = "import sys, paceline; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_snapshots_arrays_are_read_only_views_that_keep_their_version():
    store = Store({"w": np.zeros(100_000)}, SGD)
    array, again = store.snapshot()["w"], store.snapshot()["w"]
    assert np.shares_memory(array, again)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.setflags(write=True)
    part = array[10:]
    for _ in range(10):
        store.push({"w": np.ones(100_000)})
    assert (store.snapshot()["w"] == -10).all()
    del store, array, again
    gc.collect()
    assert not part.any()


def test_a_snapshot_is_a_mapping_of_any_type():
    given = {str(it): np.ones((2, 0 if it == "u1" else 2), it) for it in ["?", "u1", ">i4", "f8"]}
    snapshot = Store(given).snapshot()
    assert [it.dtype for it in snapshot.values()] == ["?", "u1", "i4", "f4"]
    assert all(np.array_equal(snapshot[name], it) for name, it in given.items())
    assert "nothing" not in snapshot


def test_a_push_takes_any_array_and_gives_a_receipt():
    store, gradient = store_of(), np.arange(6.0).reshape(3, 2).T
    receipt = store.push({"w": gradient}, assign={"count": 5})
    assert receipt == (1, pytest.approx(55**0.5))
    assert np.array_equal(store.snapshot()["w"], -gradient) and store.snapshot()["count"] == 5
    store.push(assign={"bias": [7]})
    assert store.snapshot()["bias"] == 7


def test_threads_lose_no_push_and_a_key_counts_once():
    store = store_of(threads=2)
    with ThreadPoolExecutor(4) as pool:
        pushed = list(pool.map(lambda n: store.push({"bias": [1]}, keys=[(7, n // 2)]), range(400)))
    assert (pushed.count(None), store.version, store.snapshot()["bias"]) == (200, 200, -199)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -3),
        ({"max_grad_norm": 1.0}, 0),
        ({"groups": {"b*": Rule("SGD", lr=0.5, maximize=True)}}, 3),
        ({"schedule": Schedule("constant", warmup_steps=4)}, 0),
    ],
)
def test_settings(settings, expected):
    store = store_of(**settings)
    store.push({"bias": [4]})
    assert store.snapshot()["bias"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("curve", "second"), [("linear", 5 / 6), ("cosine", 0.875)])
def test_a_schedule_falls_to_its_floor(curve, second):
    store = store_of(schedule=Schedule(curve, steps=3, floor=0.5))
    seen = [1.0] + [store.push({"bias": [1]}) and store.snapshot()["bias"][0] for _ in range(5)]
    assert -np.diff(seen)[[0, 1, 3, 4]] == pytest.approx([1, second, 0.5, 0.5])


@pytest.mark.parametrize(
    ("push", "error"),
    [
        ({"gradients": {"w": np.ones((3, 2))}}, paceline.InvalidError),
        ({"gradients": {"bias": [1.0], "x": [1.0]}}, paceline.UnknownTensorError),
        ({"gradients": {"bias": [np.nan]}}, paceline.NonFiniteError),
        ({"gradients": {"bias": [1j]}}, paceline.UnsupportedTensorError),
        ({"gradients": {"bias": [None]}}, paceline.UnsupportedTensorError),
        ({"gradients": {"w": np.ones((2, 3))}}, paceline.InvalidError),
        ({"gradients": {"count": 1}}, paceline.InvalidError),
        ({"assign": {"count": 0.5}}, paceline.InvalidError),
        ({"gradients": {"bias": [1]}, "computed_on": store_of().snapshot()}, paceline.StaleError),
    ],
)
def test_a_refused_push_changes_nothing(push, error):
    store = store_of(frozen="w")
    with pytest.raises(error):
        store.push(**push)
    assert store.version == 0


def test_a_stale_push_is_refused():
    store = store_of()
    old = store.snapshot()
    store.push({"bias": [1]}, computed_on=old, max_staleness=0)
    with pytest.raises(paceline.StaleError):
        store.push({"bias": [1]}, computed_on=old, max_staleness=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule("Adamw2", lr=1), "AdamW"),
        (lambda: Rule("AdamW", lr=1, momentum=0.9), "no setting momentum"),
        (lambda: Rule("AdamW", lr=1, betas=0.9), "betas"),
        (lambda: Rule("AdamW", lr=-1), "learning rate"),
        (lambda: store_of(threads=0), "threads"),
        (lambda: store_of(schedule=Schedule("steps")), "curve"),
        (lambda: Shards(10, batch_size=0), "batch"),
        (lambda: Shards(10, lease_timeout=-1), "lease_timeout"),
        (lambda: Shards(10, resume="nonsense"), "line 1"),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, message):
    with pytest.raises(paceline.InvalidError, match=message):
        make()


def test_a_wait_ends_with_a_push_or_its_timeout():
    store = store_of()
    first = store.snapshot()
    with pytest.raises(paceline.WaitTimeoutError):
        store.wait_newer(first, 0.06)
    threading.Thread(target=store.push, args=[{"bias": [1]}]).start()
    assert store.wait_newer(first, 60).version == 1


def wait_for_a_version():
    store = store_of()
    store.wait_newer(store.snapshot(), 600)


def wait_for_a_batch():
    shards = Shards(1, lease_timeout=600)
    holder = iter(shards.join(0))
    next(holder)
    list(shards.join(1))


def wait_for_a_shutdown():
    pod = paceline.Pod(store_of(), Shards(1, lease_timeout=600))
    holder = iter(pod.join(0))
    next(holder)
    pod.shutdown()


@pytest.mark.parametrize("wait", [wait_for_a_version, wait_for_a_batch, wait_for_a_shutdown])
def test_a_wait_answers_ctrl_c(wait):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_saved_store_continues_with_the_same_bits_or_as_a_new_stage(tmp_path):
    store = store_of(Rule("AdamW", lr=0.1, moments="8bit"))
    store.push({"bias": [1]})
    store.learning_rate = 0.01
    store.save(tmp_path / "run")
    loaded = Store(tmp_path / "run")
    for each in store, loaded:
        each.push({"bias": [-3]})
    assert (loaded.snapshot()["bias"], loaded.learning_rate) == (store.snapshot()["bias"], 0.01)
    assert (loaded.version, Store(tmp_path / "run", SGD, new_stage=True).version) == (2, 0)


def test_an_export_has_its_precision_and_ties(tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    store_of().snapshot().export(first, precision="bf16", ties={"alias": "bias"})
    Store(first).snapshot().export(second, like=first)
    alias = load_file(second)["alias"]
    assert (alias.dtype, alias.item()) == (torch.bfloat16, 1)


def test_a_strict_load_takes_the_export_of_a_tied_gpt2(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=96, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    trained, fresh = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    store = Store({name: it.detach().numpy() for name, it in trained.named_parameters()})
    path = tmp_path / "model.safetensors"
    store.snapshot().export(path, ties={"lm_head.weight": "transformer.wte.weight"})
    fresh.load_state_dict(load_file(path), strict=True)
    assert torch.equal(fresh.lm_head.weight, trained.lm_head.weight)


def test_a_folder_rotates_and_passes_over_a_damaged_file(tmp_path):
    store, resumed = store_of(), store_of()
    with Folder(tmp_path, keep=2) as folder:
        assert folder.resume(store) is None
        for _ in range(3):
            store.push({"bias": [1]})
            newest = folder.save(store)
        newest.write_bytes(newest.read_bytes()[:-1])
        with pytest.warns(RuntimeWarning, match="skipped"):
            folder.resume(resumed)
        script = "import sys, paceline; paceline.Folder(sys.argv[1]).__enter__()"
        other = subprocess.run(
            [sys.executable, "-c", script, tmp_path], capture_output=True, check=False
        )
        assert b"CheckpointError" in other.stderr
    assert (resumed.version, len(list(tmp_path.iterdir()))) == (2, 2)
    with pytest.raises(paceline.CheckpointError):
        Store(newest)
    with pytest.raises(paceline.IoError):
        Store(tmp_path / "missing")


def test_shards_count_each_sample_once_across_a_break_and_a_resume():
    shards, seen = Shards(100, batch_size=7, epochs=2, seed=3, fingerprint=1), []
    for batch in shards.join(0):
        if batch.number == 5:
            break
        seen += batch.samples
    assert (shards.batches_done, shards.batches, shards.epoch) == (5, 30, 0)
    settings = {"batch_size": 7, "epochs": 2, "seed": 3, "resume": shards.progress()}
    resumed = Shards(100, workers=3, fingerprint=1, **settings)
    with ThreadPoolExecutor(3) as pool:
        for batches in pool.map(lambda rank: list(resumed.join(rank)), range(3)):
            seen += [sample for batch in batches for sample in batch.samples]
    assert sorted(seen) == sorted([*range(100)] * 2) != seen
    with pytest.raises(paceline.InvalidError, match="saved progress"):
        Shards(100, fingerprint=2, **settings)


def test_unbalanced_shards_leave_a_workers_batches_to_it():
    shards = Shards(4, batch_size=1, workers=2, shuffle=False, balance=False, take_timeout=0.01)
    seen = []
    with shards.join(1) as idle, pytest.raises(paceline.WaitTimeoutError):
        idle.heartbeat()
        for batch in shards.join(0):
            seen += batch.samples
    assert seen == [0, 1]
    with pytest.raises(paceline.InvalidError, match="closed"):
        idle.heartbeat()

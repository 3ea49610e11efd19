"""DDP, ZeRO and FSDP2, on two Gloo ranks. Each test forks its ranks, which spares their imports."""

import copy
import datetime
import math
import os
import sys

import paceline.torch
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import FORMATS, assert_close, assert_same, ours, random, theirs
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")
LIMIT = 0.05


@pytest.fixture
def on_two_ranks(tmp_path):
    def rank_main(rank, work):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, timeout = dist.FileStore(str(tmp_path / "ranks"), 2), datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        work(rank)
        dist.barrier()

    return lambda work: torch.multiprocessing.start_processes(
        rank_main, (work,), nprocs=2, start_method="fork"
    )


def network(dtype=torch.float32):
    """Its shards are uneven, and one rank has none of the last layer."""
    torch.manual_seed(1)
    layers = torch.nn.Linear(40, 13), torch.nn.Tanh(), torch.nn.Linear(13, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def sharded(dtype=torch.float32, **options):
    return fully_shard(network(dtype), **{"mesh": init_device_mesh("cpu", (2,)), **options})


def fit(model, optimizer, steps, rank=slice(None), before_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        inputs = random((2, 3, 40), step)[rank].to(next(model.parameters()).dtype)
        model(inputs).square().mean().backward()
        before_step()
        optimizer.step()
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]


def on_one_rank(name):
    """The weights after four steps of PyTorch's class, and the last norm."""
    model, norms = network(), []

    def clip():
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())

    weights = fit(model, theirs(name, model.parameters()), range(4), before_step=clip)
    assert min(norms) > LIMIT
    return weights, norms[-1]


def test_ddp(on_two_ranks):
    def work(rank):
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
        optimizer = ours("AdamW", model.parameters(), max_grad_norm=LIMIT)
        assert_close(
            (fit(model, optimizer, range(4), rank), optimizer.grad_norm), on_one_rank("AdamW")
        )

    on_two_ranks(work)


def test_zero_clips_by_the_whole_norm_and_resumes(on_two_ranks):
    def make(model):
        settings = {"lr": 0.01, "max_grad_norm": LIMIT}
        return ZeroRedundancyOptimizer(model.parameters(), paceline.torch.AdamW, **settings)

    def work(rank):
        model = DistributedDataParallel(network())
        optimizer = make(model)
        fit(model, optimizer, range(2), rank)
        for to in range(2):
            optimizer.consolidate_state_dict(to)
            if to == rank:
                saved = copy.deepcopy(optimizer.state_dict())
        optimizer = make(model)
        optimizer.load_state_dict(saved)
        weights = fit(model, optimizer, range(2, 4), rank)
        assert_close((weights, optimizer.optim.grad_norm), on_one_rank("AdamW"))

    on_two_ranks(work)


@pytest.mark.parametrize("kind", ["sharded", "replicated", "partly sharded"])
def test_fsdp2_clips_by_the_whole_norm(on_two_ranks, kind):
    def work(rank):
        if kind == "replicated":
            model = sharded(mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
        elif kind == "partly sharded":
            model, rank = network(), slice(None)
            fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
        else:
            model = sharded()
        optimizer = ours("NAdam", model.parameters(), max_grad_norm=LIMIT)
        assert_close(
            (fit(model, optimizer, range(4), rank), optimizer.grad_norm), on_one_rank("NAdam")
        )

    on_two_ranks(work)


@pytest.mark.filterwarnings("ignore:skipped a step")
def test_fsdp2_skips_on_every_rank_for_a_nan_on_one(on_two_ranks):
    def work(rank):
        model = sharded()
        optimizer = ours("AdamW", model.parameters(), max_grad_norm=LIMIT)

        def spoil():
            if rank == 1:
                model[0].bias.grad.to_local()[0] = math.nan

        before = fit(model, optimizer, [0], rank)
        assert_same(fit(model, optimizer, [1], rank, spoil), before)
        assert optimizer.skipped_steps == 1

    on_two_ranks(work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("moments", FORMATS)
def test_fsdp2_resumes_from_a_distributed_checkpoint(on_two_ranks, tmp_path, moments, dtype):
    def make(model):
        return model, ours("AdamW", model.parameters(), max_grad_norm=LIMIT, moments=moments)

    def state_of(run):
        return dict(zip(("model", "optim"), get_state_dict(*run), strict=True))

    def load(run):
        state = state_of(run)
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"])
        return run

    def work(rank):
        run = make(sharded(dtype))
        fit(*run, range(2), rank)
        assert all(isinstance(it["exp_avg"], DTensor) for it in run[1].state.values())
        dcp.save(state_of(run), checkpoint_id=tmp_path / "saved")
        expected = fit(*run, range(2, 4), rank)
        assert_same(fit(*load(make(sharded(dtype))), range(2, 4), rank), expected)

        # Resharded, to one whole model on each rank.
        if moments == "8bit":
            with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*_scale"):
                load(make(network(dtype)))
        else:
            tolerance = 1e-2 if dtype == torch.bfloat16 else {"f32": 1e-5, "16bit": 1e-3}[moments]
            assert_close(fit(*load(make(network(dtype))), range(2, 4)), expected, tolerance)

    on_two_ranks(work)

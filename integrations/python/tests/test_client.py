"""Workers of a `paceline-server` on loopback, and its operator."""

import copy
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fashion
import numpy as np
import paceline.torch
import pytest
import torch
from helpers import DOCS, SERVER, address_of, assert_same, eventually, make_secrets, random, serving
from paceline import Client, InvalidError, Rule, Shards, Steering, Store
from paceline.torch import leases, local_steps
from torch import nn

INPUTS = random((48, 4), 1)


def net():
    """With buffers, a tie, a frozen layer, and a weight that is not contiguous."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), *(nn.Linear(4, 4) for _ in range(3)))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    model[4].weight = nn.Parameter(model[4].weight.detach().t())
    return model


def scalar(value=1.0):
    return nn.ParameterDict({"w": nn.Parameter(torch.tensor([value]))})


def singles(batches):
    return Shards(batches, batch_size=1, shuffle=False, take_timeout=60)


def same(one, other):
    return set(one) == set(other) and all(np.array_equal(one[it], other[it]) for it in one)


@pytest.mark.parametrize("is_local", [False, True])
def test_the_same_loop_gives_the_same_bits_on_a_server_as_in_a_pod(is_local):
    def work(worker, model):
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in local_steps(worker, model, inner, 3) if is_local else leases(worker, model):
            loss = model(INPUTS[step.batch.samples]).square().mean()
            loss.backward()
            step.figure("loss", loss.item())

    def remote(model):
        with Client(address, shards) as client:
            work(client, model)

    shards, store = (
        Shards(48, batch_size=8, epochs=2),
        paceline.torch.store_from(net(), Rule("AdamW", lr=0.1)),
    )
    with paceline.Pod(store, shards, mode=("sync", 3)) as pod, pod.join(0) as worker:
        work(worker, net())
    with serving("--optimizer adamw --learning-rate 0.1 --mode sync --mode-size 3") as address:
        with ThreadPoolExecutor() as pool:
            list(pool.map(remote, [net(), net()]))
        pulled = Client(address).pull()
        assert same(pulled, store.snapshot()) and pulled.version == 4
        assert pulled["1.num_batches_tracked"] == (36 if is_local else 12)
        assert Steering(address).status().figures == pytest.approx(pod.figures)


def test_a_parameter_that_the_loop_has_written_to_is_sent_again():
    model = net()
    given = copy.deepcopy(model.state_dict())
    with serving() as address, Client(address, singles(3)) as client:
        for lease in leases(client, model):
            assert_same(model.state_dict(), given)
            if lease.batch.number == 1:
                assert same(client.pull(), lease.snapshot)
            with torch.no_grad():
                model[3].weight.zero_()
                model[4].weight.zero_()


def test_a_model_of_another_shape_is_refused():
    with serving() as address, Client(address, singles(9)) as client:
        next(leases(client, nn.Linear(2, 3)))
        with pytest.raises(InvalidError, match=r"'weight' has the shape \(2, 3\)"):
            next(leases(client, nn.ParameterDict({"weight": torch.zeros(2, 3)})))
        with pytest.raises(InvalidError, match='no tensor "w"'):
            next(leases(client, scalar()))
        with pytest.raises(InvalidError, match="other samples"):
            next(iter(Client(address, singles(8))))


def test_two_rounds_that_end_at_08_and_04_make_08_under_an_outer_rate_of_a_half():
    with serving("--optimizer sgd --learning-rate 0.5 --mode sync --mode-size 2") as address:
        model = scalar()
        with Client(address, Shards(4, batch_size=2, shuffle=False)) as client:
            steps = local_steps(client, model, torch.optim.SGD(model.parameters(), lr=1), 1)
            seeds = set()
            for step in steps:
                model["w"].grad = torch.tensor([[0.1, 0.3][step.batch.number]])
                seeds.add(step.batch.seed)
            assert client.pull()["w"] == pytest.approx([0.8]) and len(seeds) == 4


DIES_MID_ROUND = """
import os, sys, paceline.torch, torch
model = torch.nn.ParameterDict({"seen": torch.zeros(12)})
client = paceline.Client(sys.argv[1], paceline.Shards(12, batch_size=4))
steps = paceline.torch.local_steps(client, model, torch.optim.SGD(model.parameters(), lr=1), 1)
for count, step in enumerate(steps):
    model["seen"][step.batch.samples].sum().neg().backward()
    if count == int(sys.argv[2]):
        os._exit(3)
"""


def test_each_sample_counts_once_when_a_worker_dies_mid_round():
    with serving("--optimizer sgd --learning-rate 1 --lease-timeout 2") as address:
        codes = [
            subprocess.call([sys.executable, "-c", DIES_MID_ROUND, address, it])
            for it in ("6", "-1")
        ]
        assert codes == [3, 0] and Client(address).pull()["seen"].tolist() == [1] * 12


def test_heartbeats_keep_a_slow_batch_and_give_up_a_hung_one():
    with serving("--lease-timeout 3") as address, Steering(address) as steering:
        options = [
            {"heartbeat_seconds": 0.1},
            {"heartbeat_seconds": 0.1, "hang_timeout": 0.5},
            {"heartbeat_seconds": 60},
        ]
        clients = [Client(address, singles(9), **it) for it in options]
        loops = [leases(client, scalar()) for client in clients]
        kept, *_ = [next(loop).batch.number for loop in loops]
        eventually(lambda: steering.status().workers == 1)
        with Client(address, singles(9)) as other:
            others = [lease.batch.number for lease in itertools.islice(other, 8)]
        assert sorted([kept, *others]) == list(range(9))
        for loop in loops:
            loop.close()
        eventually(lambda: "paceline-heartbeat" not in [it.name for it in threading.enumerate()])


def test_arrays_are_pulled_pushed_and_leased_with_no_module():
    fine = 1 + 2**-10
    with serving() as address, Client(address, singles(2)) as client:
        with pytest.raises(paceline.ServerError, match="no model"):
            client.pull()
        model = Store({"w": [fine, 2.0], "count": 0}).snapshot()
        assert [client.initialize(model), client.initialize(model)] == [True, False]
        assert Client(address, bf16=True).pull()["w"].tolist() == [1, 2]
        follower = Client(address)
        first = follower.pull()
        with pytest.raises(paceline.WaitTimeoutError):
            follower.pull_newer(0.01)

        assert [client.push({"w": [0.0, 1.0]}, keys=[(1, 1)]) for _ in "ab"] == [(1, 1.0), None]
        with pytest.raises(paceline.StaleError):
            follower.push({"w": [0.0, 1.0]}, max_staleness=0)
        assert (follower.pull_newer(60)["w"][1], first["w"][1]) == (1, 2)
        for lease in client:
            gradient = lease.snapshot["w"] / 2
            lease.gradient("w", gradient)
            gradient[:] = np.nan
            lease.increment("count", 1)
        with pytest.raises(InvalidError, match="has ended"):
            lease.figure("loss", 1)
        client.push(assign={"count": client.pull()["count"] * 10})
        assert same(client.pull(), {"w": [fine / 4, 0.25], "count": 20})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shards": Shards(9, lease_timeout=5)}, "--lease-timeout"),
        ({"data_hash": 1}, "no shards"),
        ({"timeout": 0}, "timeout"),
        ({"heartbeat_seconds": 0}, "heartbeat_seconds"),
        ({"hang_timeout": float("nan")}, "hang_timeout"),
        ({"token": "two words"}, "token"),
        ({"tls_authority": "/no/such/file"}, "cannot read"),
        ({"tls_authority": os.devnull}, "PEM"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, words):
    with serving() as address, pytest.raises(paceline.Error, match=words):
        Client(address, **settings)


def test_other_data_is_refused_by_its_hash():
    with serving() as address:
        next(leases(Client(address, singles(9), data_hash=1), scalar()))
        with pytest.raises(InvalidError, match="other data"):
            next(iter(Client(address, singles(9), data_hash=2)))


def test_ctrl_c_ends_a_call_that_gets_no_answer():
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        accepted = pool.submit(lambda: (mute.accept(), os.kill(os.getpid(), signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            Client(f"127.0.0.1:{mute.getsockname()[1]}", timeout=600)
        accepted.result()[0][0].close()


def test_the_guides_certificate_works_and_a_plain_one_fails_at_once_with_the_recipe(tmp_path):
    flags, authority = make_secrets(tmp_path, "127.0.0.1"), tmp_path / "cert.pem"
    token = (tmp_path / "token").read_text().strip()
    plain = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=127.0.0.1"
    with serving(flags, cwd=tmp_path) as address:
        Client(address, token=token, tls_authority=authority)
        with pytest.raises(paceline.ServerError, match="token is missing"):
            Client(address, tls_authority=authority)

    subprocess.run(plain.split(), cwd=tmp_path, check=True, capture_output=True)
    with serving(flags, cwd=tmp_path) as address, pytest.raises(paceline.ServerError) as refusal:
        Client(address, token=token, tls_authority=authority, retries=10**6)
    recipe = re.search("openssl req .*", str(refusal.value))[0].replace("ADDRESS", "127.0.0.1")
    subprocess.run(recipe.split(), cwd=tmp_path, check=True, capture_output=True)
    with serving(flags, cwd=tmp_path) as address:
        Client(address, token=token, tls_authority=authority)


def test_an_operator_steers_a_run_from_inside_its_loop(tmp_path):
    model = nn.ParameterDict({name: torch.zeros(1) for name in ("body", "head", "late")})
    flags = "--optimizer sgd --learning-rate 1 --freeze late --checkpoint saves"
    with (
        serving(flags, cwd=tmp_path) as address,
        Steering(address) as steering,
        ThreadPoolExecutor() as pool,
    ):
        for lease in leases(Client(address, singles(99)), model):
            sum(model.values()).backward()
            if lease.batch.number == 1:
                status = steering.configure(lr=0.5, groups={"h*": {"lr": 4}}, unfreeze="late")
                assert status.learning_rates == {"body": 0.5, "head": 4, "late": 0.5}
                with pytest.raises(InvalidError, match="'nesterov' cannot be changed"):
                    steering.configure(nesterov=True)
                assert (tmp_path / steering.save()).exists()
            elif lease.batch.number == 2:
                status = steering.configure(freeze=["body"], max_grad_norm=9)
                assert status.frozen == ["body"] and "joint norm of 9" in str(status)
                assert same(steering.export(), {"body": [-1.5], "head": [-5], "late": [0]})
                stopping = pool.submit(Steering(address).stop)
                eventually(lambda: steering.status().stopped)
        saved = Store(tmp_path / stopping.result()).snapshot()
        assert same(saved, {"body": [-1.5], "head": [-9], "late": [-0.5]})


def test_the_command_has_help_and_exit_codes_and_saves_on_ctrl_c(tmp_path):
    assert "Usage: paceline-server set" in subprocess.check_output([SERVER, "set", "-h"], text=True)
    assert subprocess.run([SERVER, "--nonsense"], capture_output=True, check=False).returncode == 2
    command = [SERVER, "--listen", "127.0.0.1:0", "--export", tmp_path / "last"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        Client(address_of(server)).initialize(Store({"w": [3.0]}).snapshot())
        server.send_signal(signal.SIGINT)
        assert server.wait(120) == 0 and Store(tmp_path / "last").snapshot()["w"] == [3]


def test_the_guides_snippets_run_against_their_servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"```(sh|python)\n(.*?)```", (DOCS / "remote.md").read_text("utf-8"), re.DOTALL
    )
    names, flags, ran = {}, None, 0
    for language, code in blocks:
        if language == "sh":
            flags = re.search("^paceline-server (--.*)", code, re.MULTILINE)[1].rstrip("& ")
            continue
        with serving(flags) as address:
            exec(code.replace("127.0.0.1:50051", address), names)  # noqa: S102
            status = Steering(address).status()
        ran += status.batches_done == status.batches > 0
    assert ran == 2


@pytest.mark.skipif(not fashion.DATA.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--optimizer adamw --learning-rate 2e-3", "--bf16"),
        ("--optimizer sgd --learning-rate 1", "--local-steps 20"),
    ],
)
def test_the_example_learns(flags, options):
    with serving(flags) as address:
        command = [sys.executable, fashion.__file__, "--connect", address, "--epochs", "1"]
        assert float(subprocess.check_output(command + options.split()).split()[-1][:-1]) > 80

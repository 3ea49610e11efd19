"""A server and its workers on several hosts, which are network namespaces of the test's own."""

import os
import shutil
import sys
from pathlib import Path

import fashion
import gated_worker
import numpy as np
import paceline.torch
import pytest
from helpers import SERVER, address_of, eventually, make_secrets
from network import Network


@pytest.fixture
def network():
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("several hosts need Linux, root and iproute2")
    try:
        made = Network(4)
    except OSError as error:
        pytest.skip(f"several hosts need network namespaces and /dev/net/tun: {error}")
    with made:
        yield made


@pytest.mark.skipif(not fashion.DATA.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_a_partition_a_killed_worker_and_a_restarted_server_change_no_bit(network, tmp_path):
    hub, *hosts = network.hosts
    flags = f"""--listen {hub.ip}:50051 {make_secrets(tmp_path, hub.ip)} --mode sync --mode-size 3
        --optimizer adamw --learning-rate 2e-3 --lease-timeout 3 --export result
        --checkpoint saves --checkpoint-every-versions 50""".split()
    server = hub.start(SERVER, *flags, cwd=tmp_path)
    address, script = address_of(server), gated_worker.__file__
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(Path(fashion.__file__).parent)},
    }
    workers = [
        host.start(sys.executable, script, address, at, **options) for at, host in enumerate(hosts)
    ]
    assert [worker.stdout.readline() for worker in workers] == ["connected\n"] * 3
    for worker in workers:
        print(file=worker.stdin, flush=True)

    def holder(batch):
        eventually((gate := tmp_path / f"gate-{batch}").is_symlink)
        return int(os.readlink(gate))

    def status():
        secrets = {
            "token": (tmp_path / "token").read_text().strip(),
            "tls_authority": tmp_path / "cert.pem",
        }
        return hub.call(lambda: paceline.Steering(address, **secrets).status())

    first, second, third = gated_worker.GATES
    cut_off = hosts[holder(first)]
    network.toggle(cut_off)
    (tmp_path / f"open-{first}").touch()

    killed = workers.pop(holder(second))
    killed.kill()
    network.toggle(cut_off)

    holder(third)
    before = status().batches_done
    server.kill()
    server.wait()
    server = hub.start(SERVER, *flags, cwd=tmp_path)
    assert server.stdout.readline().startswith("resuming from") and address_of(server) == address
    (tmp_path / f"open-{third}").touch()
    assert before > second and [worker.wait(300) for worker in workers] == [0, 0]
    assert status().batches_done == 469
    server.terminate()
    assert server.wait(120) == 0

    model, train = fashion.new_model(), fashion.read(fashion.DATA, "train")
    store = paceline.torch.store_from(model, paceline.Rule("AdamW", lr=2e-3))
    with paceline.Pod(store, gated_worker.shards(), mode=("sync", 3)) as pod, pod.join(0) as worker:
        gated_worker.work(worker, train)
    unbroken, result = store.snapshot(), paceline.Store(tmp_path / "result").snapshot()
    assert all(np.array_equal(unbroken[it].view("u4"), result[it].view("u4")) for it in unbroken)
    paceline.torch.load_snapshot(model, result)
    assert fashion.accuracy(model, fashion.read(fashion.DATA, "t10k")) > 0.8


def test_a_host_that_is_cut_off_frees_its_seats_and_its_batches(network):
    hub, lost, spare, _ = network.hosts
    flags = f"--listen {hub.ip}:1 --insecure --max-clients 2 --idle-timeout 6 --lease-timeout 3600"
    address = address_of(hub.start(SERVER, *flags.split()))
    shards = paceline.Shards(4, batch_size=1, take_timeout=60)

    def hold():
        client = paceline.Client(address, shards, hang_timeout=0.001)
        client.initialize(paceline.Store({"w": [0.0]}).snapshot())
        loop = iter(client)
        return loop, next(loop)

    def replace(retries):
        with paceline.Client(address, shards, retries=retries) as client:
            return sorted(lease.batch.number for lease in client)

    held = [lost.call(hold) for _ in range(2)]
    with pytest.raises(paceline.ServerError, match="limit of 2 clients"):
        spare.call(replace, 0)
    network.toggle(lost)
    assert spare.call(replace, 20) == [0, 1, 2, 3]
    network.toggle(lost)
    lost.call(held.clear)

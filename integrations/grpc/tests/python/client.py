"""Drives a fresh `paceline-server --optimizer sgd --learning-rate 1` with grpcio alone.

Usage: client.py HOST:PORT TOKEN
"""

import functools
import math
import secrets
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

sys.path.append(str(Path(__file__).parents[2] / "proto"))
pb, services = grpc.protos_and_services("paceline/v1/parameter_server.proto")

CHUNK = 256 << 10
# More than gRPC's 4 MiB for a message.
LARGE = 1_500_000

Tensors = dict[str, array]


def describe(tensors: Tensors) -> list[Any]:
    return [
        pb.Tensor(name=name, data_type=pb.DATA_TYPE_F32, shape=[len(values)])
        for name, values in tensors.items()
    ]


def stream(message: Any, header: Any, tensors: Tensors) -> Iterator[Any]:
    yield message(header=header)
    data = b"".join(values.tobytes() for values in tensors.values())
    for start in range(0, len(data), CHUNK):
        yield message(data=data[start : start + CHUNK])


def collect(messages: Iterable[Any]) -> tuple[Any, bytes]:
    parts = list(messages)
    return parts[0].header, b"".join(part.data for part in parts)


def unpack(header: Any, data: bytes) -> Tensors:
    tensors, start = {}, 0
    for tensor in header.tensors:
        end = start + 4 * math.prod(tensor.shape)
        tensors[tensor.name], start = array("f", data[start:end]), end
    assert start == len(data)
    return tensors


def refusal(call: Callable[[], Any]) -> tuple[Any, str]:
    try:
        call()
    except grpc.RpcError as error:
        return error.code(), dict(error.trailing_metadata())["paceline-reason"]
    raise AssertionError("the call was not refused")


def main(address: str, token: str) -> None:
    channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
    stub = services.ParameterServerStub(channel)

    def call(method: str, request: Any) -> Any:
        metadata = [("authorization", f"Bearer {token}")]
        return getattr(stub, method)(request, metadata=metadata, timeout=60)

    def push(gradients: Tensors, **fields: Any) -> Any:
        header = pb.PushHeader(gradients=describe(gradients), **fields)
        return call("Push", stream(pb.PushRequest, header, gradients))

    for service in ["", "paceline.v1.ParameterServer"]:
        health = health_pb2_grpc.HealthStub(channel)
        answer = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
        assert answer.status == answer.SERVING
    anonymous = functools.partial(stub.Stats, pb.StatsRequest(), timeout=60)
    assert refusal(anonymous) == (grpc.StatusCode.UNAUTHENTICATED, "unauthenticated")
    assert call("Heartbeat", pb.HeartbeatRequest()).revision == 1
    assert call("Heartbeat", pb.HeartbeatRequest(revision=99)).revision == 2

    model = {"w": array("f", range(LARGE)), "b": array("f", [0, 0])}
    header = pb.InitializeHeader(tensors=describe(model))
    for created in [True, False]:
        assert call("Initialize", stream(pb.InitializeRequest, header, model)).created == created
    first, data = collect(call("Pull", pb.PullRequest()))
    assert unpack(first, data) == model

    # A keyed push applies once, and the next pull brings only what it changed.
    key = pb.Key(source=secrets.randbits(64) | 1 << 63, number=0)
    keyed = {"keys": [key], "floors": [key], "computed_on": first.stamp}
    gradient = {"b": array("f", [3, 4])}
    pushed = push(gradient, **keyed)
    assert pushed.outcome == pb.PUSH_OUTCOME_APPLIED
    assert (pushed.receipt.version, pushed.receipt.grad_norm) == (1, 5)
    assert push(gradient, **keyed).outcome == pb.PUSH_OUTCOME_DUPLICATE
    second, data = collect(call("Pull", pb.PullRequest(since=first.stamp)))
    assert second.incremental and unpack(second, data) == {"b": array("f", [-3, -4])}

    assert push({"w": model["w"]}).receipt.version == 2
    assert not any(collect(call("Pull", pb.PullRequest(names=["w"])))[1])
    not_finite = refusal(lambda: push({"b": array("f", [0, math.nan])}))
    assert not_finite == (grpc.StatusCode.INVALID_ARGUMENT, "non-finite")
    stale = refusal(lambda: push(gradient, computed_on=first.stamp, max_staleness=1))
    assert stale == (grpc.StatusCode.ABORTED, "stale")

    worker, seen = secrets.randbits(63) + 1, []
    take = pb.TakeRequest(worker=worker, plan=pb.Plan(samples=10, batch_size=4, epochs=1))
    while not (taken := collect(call("Take", take))[0]).finished:
        take.since.CopyFrom(taken.weights.stamp)
        assert call("Heartbeat", pb.HeartbeatRequest(worker=worker)).live
        seen += taken.lease.samples
        header = pb.CommitHeader(worker=worker, lease=taken.lease.id, gradients=describe(gradient))
        header.partial = True
        header.figures.add(name="loss", value=0.5)
        outcome = call("Commit", stream(pb.CommitRequest, header, gradient)).outcome
        assert outcome == pb.COMMIT_OUTCOME_APPLIED
    call("Leave", pb.LeaveRequest(worker=worker))
    assert sorted(seen) == list(range(10))

    stats = call("Stats", pb.StatsRequest())
    assert (stats.stamp.version, stats.samples, stats.duplicates) == (5, 10, 1)
    assert [(figure.name, figure.mean) for figure in stats.figures] == [("loss", 0.5)]
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])

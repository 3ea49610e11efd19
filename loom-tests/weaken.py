#!/usr/bin/env python3
"""Weakens each ordering and each compare-and-swap in turn, and expects a loom model to fail.

The models are built once; src/sync/weaken.rs applies a mutant at run time. A first pass runs each
model unchanged and notes the calls that it reaches. A mutant then runs only the models that reach
it, quickest first, until one fails. A survivor needs a reason in survivors.toml, and a reason needs
a survivor.
"""

import argparse
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sites import Mutant, mutants

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Model:
    """A test that passes unchanged."""

    name: str
    seconds: float
    sites: frozenset[str]


def build(folder: str) -> str:
    """Copies the models' binary into `folder`, where no later build can replace it."""
    command = "cargo test -p paceline-loom --test models --no-run"
    command += " --message-format json-render-diagnostics"
    output = subprocess.check_output(command.split(), cwd=HERE, text=True)
    paths = [json.loads(line).get("executable") for line in output.splitlines()]
    return str(shutil.copy(next(filter(None, paths)), folder))


def run(binary: str, model: str, plan: str) -> tuple[bool, float, str]:
    """Whether the model passes, the processor time that it takes, and its output."""
    with subprocess.Popen(
        [binary, "--exact", model, "--nocapture"],
        env=os.environ | {"PACELINE_WEAKEN": plan, "RUST_BACKTRACE": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        output = "".join(child.stdout or [])
        _, status, usage = os.wait4(child.pid, 0)
    # A crash counts as a failure: a mutant can make a helper thread follow a dangling pointer.
    if -os.waitstatus_to_exitcode(status) in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        raise SystemExit(f"{model} was stopped from outside, under {plan}:\n{output}")
    return status == 0, usage.ru_utime + usage.ru_stime, output


def trace(binary: str, name: str) -> Model:
    passed, seconds, output = run(binary, name, "trace")
    if not passed:
        raise SystemExit(f"{name} fails with nothing weakened:\n{output}")
    return Model(name, seconds, frozenset(re.findall(r"reached .*\b(src/\S+)", output)))


def judge(binary: str, models: list[Model], mutant: Mutant, excused: bool) -> tuple[str, str]:
    """The verdict on one mutant, and a detail."""
    reaching = [model.name for model in models if mutant.site in model.sites]
    for model in reaching:
        if not run(binary, model, f"{mutant.site} {mutant.strength}")[0]:
            return "STALE" if excused else "caught", model
    return "excused" if excused else "SURVIVED", f"{mutant.site}, {len(reaching)} models"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mutants", nargs="?", default="", help="a pattern for mutants' names")
    parser.add_argument("--models", default="", help="a pattern for the models to try")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="models run at once")
    options = parser.parse_args()
    # A failing model often aborts.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    every = mutants(HERE.parent)
    chosen = [mutant for mutant in every if re.search(options.mutants, mutant.name)]
    if not chosen:
        parser.error(f"no mutant matches {options.mutants}")
    entries = tomllib.loads((HERE / "survivors.toml").read_text()).get("survivor", [])
    excused = {name for entry in entries if entry["reason"].strip() for name in entry["mutants"]}
    verdicts = []
    for name in sorted(excused - {mutant.name for mutant in every}):
        verdicts.append("STALE")
        print(f"STALE     {name}: there is no such mutant")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        binary = build(folder)
        listed = subprocess.check_output([binary, "--list"], text=True)
        names = [it for it in re.findall(r"(\S+): test", listed) if re.search(options.models, it)]
        models = sorted(pool.map(lambda it: trace(binary, it), names), key=lambda it: it.seconds)
        print(f"{len(models)} models pass in {sum(it.seconds for it in models):.0f} s", flush=True)
        judged = pool.map(lambda it: judge(binary, models, it, it.name in excused), chosen)
        for mutant, (verdict, detail) in zip(chosen, judged, strict=True):
            verdicts.append(verdict)
            print(f"{verdict:9} {mutant.name}: {detail}", flush=True)

    counts = (f"{verdicts.count(it)} {it.lower()}" for it in sorted(set(verdicts)))
    print(f"{len(chosen)} mutants: {', '.join(counts)}")
    return int("SURVIVED" in verdicts or "STALE" in verdicts)


if __name__ == "__main__":
    sys.exit(main())

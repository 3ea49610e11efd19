"""The guide's snippets, and the example."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same

HERE = Path(__file__).parent
GUIDE = HERE.parents[2] / "docs" / "python.md"


def test_the_guides_snippets_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets, names = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL), {}
    assert len(snippets) >= 5
    for number, snippet in enumerate(snippets):
        exec(compile(snippet, f"snippet {number}", "exec"), names)  # noqa: S102


def tiny_model(folder):
    import transformers

    vocabulary = {chr(code): code - 33 for code in range(33, 127)}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=96, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "source", [tiny_model, pytest.param(lambda _: "distilbert/distilgpt2", marks=pytest.mark.slow)]
)
def test_the_example_is_killed_and_resumes_to_the_same_bits(source, tmp_path, monkeypatch):
    import transformers

    model = source(tmp_path / "given")

    def command(output, steps):
        script = HERE.parent / "examples" / "finetune.py"
        options = ["--steps", str(steps), "--save-every", "3", "--length", "16"]
        return [sys.executable, script, GUIDE, tmp_path / output, "--model", model, *options]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with subprocess.Popen(command("cut", 10**6), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 4"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    saved = torch.load(tmp_path / "cut" / "checkpoint.pt", mmap=True)[2]
    resumed = subprocess.check_output(command("cut", saved + 2), text=True)
    assert resumed.startswith(f"step {saved + 1}:")
    subprocess.check_call(command("whole", saved + 2))

    load = transformers.AutoModelForCausalLM.from_pretrained
    given, whole, cut = (
        load(it).state_dict() for it in (model, tmp_path / "whole", tmp_path / "cut")
    )
    assert_same(cut, whole)
    assert not torch.equal(given["lm_head.weight"], whole["lm_head.weight"])

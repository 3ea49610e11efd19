"""Fine-tunes a language model on a text file. Run it again after a kill, and it goes on.

It is an ordinary PyTorch script, except for the line that makes the optimizer.
"""

import argparse
import os
from pathlib import Path

import paceline.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected a number above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("output", type=Path, help="a folder, for the checkpoint and the result")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--save-every", type=positive, default=50)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sample")
    flags = parser.parse_args()

    try:
        text = flags.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {flags.text} as UTF-8: {error}")
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < flags.length:
        parser.error(f"{flags.text} has {len(tokens)} tokens, fewer than --length")
    samples = tokens.unfold(0, flags.length, 1)
    model = AutoModelForCausalLM.from_pretrained(flags.model).train()

    optimizer = paceline.torch.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0, moments="8bit")

    flags.output.mkdir(parents=True, exist_ok=True)
    checkpoint, partial, done = flags.output / "checkpoint.pt", flags.output / "checkpoint.tmp", 0
    if checkpoint.exists():
        weights, state, done = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        del weights, state

    for step in range(done + 1, flags.steps + 1):
        torch.manual_seed(step)  # so that the batch and the dropout depend on the step alone
        batch = samples[torch.randint(len(samples), [flags.batch_size])]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
        if step % flags.save_every == 0:
            with partial.open("wb") as file:
                torch.save([model.state_dict(), optimizer.state_dict(), step], file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(checkpoint)

    model.save_pretrained(flags.output)
    tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    main()

"""A LoRA fine-tune of a language model with `onward train`, and with Transformers and PEFT.

Both start from the same weights and LoRA factors, and see the same batches of Shakespeare. Each runs in a
process of its own, and they take turns. PEFT gets a bare loop, which is faster than Transformers' trainer.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).resolve()
STEPS = 20
WARM_STEPS = 2  # These aren't timed.
LEARNING_RATE = 2e-4
ONWARD = [sys.executable, "-m", "onward"]


class Result(NamedTuple):
    losses: list[float]
    seconds_per_step: float
    seconds_in_all: float
    peak_mib: float


def batches(path: str) -> Iterator[dict[str, np.ndarray]]:
    for rows in np.load(path):
        yield {"x": rows[:, :-1], "y": rows[:, 1:]}


def prepare(folder: Path, options: argparse.Namespace) -> None:
    """Writes the batches, Onward's config, and the untrained adapter that PEFT starts from."""
    import transformers

    shakespeare = runpy.run_path(str(HERE.parent / "../examples/language_model/data.py"))["shakespeare"]
    text = shakespeare("val", 64, options.data_dir)["x"].tobytes().decode()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    np.save(folder / "tokens.npy", np.resize(tokens, (STEPS, options.batch_size, options.length + 1)))
    config = {
        "model": f"hf://{options.model}",
        "lora": {"rank": 8},
        "loss": "onward.losses:Sequence",
        "data": {
            "train": {"use": "batches.py:batches", "path": str(folder / "tokens.npy")},
            "batch_size": None,
        },
        "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "weight_decay": 0},
        "duration": STEPS,
        "log": {"every": 1},
    }
    (folder / "batches.py").write_text(HERE.read_text())
    (folder / "config.yaml").write_text(json.dumps(config))
    measure([*ONWARD, "export", folder / "config.yaml", "--what", "adapter", "--out", folder / "adapter"])


def train_with_peft(folder: Path, name: str) -> None:
    import peft
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).to(device).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    for batch in batches(str(folder / "tokens.npy")):
        x, y = (torch.tensor(batch[name], device=device) for name in "xy")
        loss = model(input_ids=x, labels=y, shift_labels=y, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"train/loss": loss.item(), "perf/seconds": time.monotonic()}))


def measure(command: list[Any]) -> tuple[str, float, float]:
    """Returns a command's output, its seconds, and its peak resident memory in MiB."""
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return output, time.monotonic() - began, usage.ru_maxrss / 1024


def run(contender: str, folder: Path, model: str) -> Result:
    if contender == "PEFT":
        lines, seconds, peak = measure([sys.executable, HERE, "--model", model, "--peft", folder])
    else:
        command = [*ONWARD, "train", folder / "config.yaml", "--out", folder / "run", "--fresh", "--quiet"]
        _, seconds, peak = measure(command)
        lines = (folder / "run/metrics.jsonl").read_text()
    rows = [json.loads(line) for line in lines.splitlines()]
    steps = np.diff([row["perf/seconds"] for row in rows[WARM_STEPS - 1 :]])
    return Result([row["train/loss"] for row in rows], float(np.mean(steps)), seconds, peak)


def compare(folder: Path, options: argparse.Namespace) -> None:
    results: dict[str, list[Result]] = {"Onward": [], "PEFT": []}
    for _ in range(options.rounds):
        for contender, own in results.items():
            own.append(run(contender, folder, options.model))

    print("| Trainer | Tokens per second | Peak memory in MiB | Seconds in all |\n| --- | --- | --- | --- |")
    for contender, own in results.items():
        speeds = ", ".join(
            f"{options.batch_size * options.length / each.seconds_per_step:.0f}" for each in own
        )
        peaks = ", ".join(f"{each.peak_mib:,.0f}" for each in own)
        seconds = ", ".join(f"{each.seconds_in_all:.0f}" for each in own)
        print(f"| {contender} | {speeds} | {peaks} | {seconds} |")
    pairs = list(zip(results["Onward"], results["PEFT"], strict=True))
    speed = statistics.median(theirs.seconds_per_step / ours.seconds_per_step for ours, theirs in pairs)
    memory = statistics.median(ours.peak_mib / theirs.peak_mib for ours, theirs in pairs)
    gap = max(np.abs(np.subtract(ours.losses, theirs.losses)).max() for ours, theirs in pairs)
    print(f"\nOnward has {speed:.2f} times PEFT's speed, at {memory:.2f} times its peak memory.")
    print(f"The {STEPS} losses differ by at most {gap:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--peft", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peft:
        train_with_peft(options.peft, options.model)
        return
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch), options)
        compare(Path(scratch), options)


if __name__ == "__main__":
    main()

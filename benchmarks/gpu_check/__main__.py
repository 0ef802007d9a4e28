"""Checks Onward on this machine's GPUs, and writes a table for the docs: `make gpu-check`.

It uses no network. Each check runs in a process of its own, so one that fails doesn't stop the others.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check import job

SECONDS_IN_ALL = 570
LOSS_TOLERANCE = 0.05  # As a share of the loss of the bare JAX loop in float32.
KILL_TEST = """
import json, sys
from onward.tools.doctor.kill_test import kill_test
print(json.dumps(kill_test(sys.argv[1:])))
"""
Result = dict[str, Any]


class Contender(NamedTuple):
    name: str
    precision: str
    command: list[str]


class Runner:
    """Runs commands that print a result as JSON, until the time is up."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SECONDS_IN_ALL

    def run(self, name: str, command: list[str]) -> Result:
        """Returns the result, or the `error` that prevented one."""
        print(f"Running: {name}", file=sys.stderr)
        seconds_left = max(0.1, self._deadline - time.monotonic())
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds_left)
        except subprocess.TimeoutExpired:
            return {"error": "There was no time left for it."}
        opening = re.search(r"^\{", done.stdout, re.MULTILINE)  # A library may have printed before it.
        if opening:
            return json.loads(done.stdout[opening.start() :])
        print(done.stderr, file=sys.stderr)
        return {"error": f"It ended with code {done.returncode}."}


def list_contenders(size: str, devices: int, torch: list[str], torch_device: str) -> list[Contender]:
    """The first is the reference for the losses. The most telling come early, in case time runs out."""
    with_jax = [sys.executable, "-m", "benchmarks.gpu_check.with_jax"]

    def onward(name: str, precision: str, **settings: Any) -> Contender:
        arguments = ["onward", size, precision, json.dumps({"devices": 1} | settings)]
        return Contender(name, precision, [*with_jax, *arguments])

    contenders = []
    for precision in ("float32", "bfloat16"):
        contenders += [
            Contender("Bare JAX loop", precision, [*with_jax, "bare", size, precision]),
            onward("Onward", precision),
            Contender("Bare PyTorch loop", precision, [*torch, size, precision, torch_device]),
        ]
    contenders.append(onward("Onward, `deterministic: false`", "bfloat16", deterministic=False))
    contenders.append(onward("Onward", "float16"))
    if devices > 1:
        contenders.append(
            onward(f"Onward, FSDP on {devices} devices", "bfloat16", devices=devices, sharding="fsdp")
        )
    return contenders


def describe_kill_test(result: Result) -> str:
    if "error" in result:
        return f"FAILED. {' '.join(result['error'].split())}"
    return "The same bits" if result["same_bits"] else "FAILED. The bits differ."


def describe_training(contender: Contender, result: Result, bare: Result, reference: Result) -> list[str]:
    """Returns a row of the table, given the bare loop's results in this precision and in float32."""
    if "error" in result:
        return [contender.name, contender.precision, "", "", "", f"FAILED. {result['error']}"]
    speed = result["tokens_per_second"]
    ratio = f"{speed / bare['tokens_per_second']:.2f}" if "tokens_per_second" in bare else ""
    expected = reference.get("loss", result["loss"])
    is_near = abs(result["loss"] - expected) <= LOSS_TOLERANCE * expected
    loss = f"{result['loss']:.3f}" if is_near else f"FAILED. It is {result['loss']:.3f}."
    return [
        contender.name,
        contender.precision,
        f"{speed:,.0f}",
        ratio,
        f"{result['peak_bytes'] / 1e6:,.0f}",
        loss,
    ]


def as_table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=job.SIZES, help="Default: full on a GPU, and tiny on a CPU.")
    parser.add_argument("--torch-python", default=sys.executable, help="A Python that has PyTorch.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="The file for the table.")
    options = parser.parse_args()
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Otherwise JAX may look for a cloud's metadata service.
    runner = Runner()
    machine = runner.run("onward doctor", [sys.executable, "-m", "onward", "doctor", "--json"])
    if not machine.get("devices"):
        raise SystemExit(f"JAX doesn't start here. {machine.get('error') or machine['notices'][0]}")
    device = machine["devices"][0]
    devices = len(machine["devices"])
    size = options.size or ("tiny" if device["platform"] == "cpu" else "full")
    # FSDP uses as many devices as divide the batch.
    sharing = max(count for count in (1, 2, 4, 8) if count <= devices)

    kill_tests = {"float32": machine["kill_test"]}
    mixed = ["precision=bfloat16", *(["sharding=fsdp", f"--devices={sharing}"] if sharing > 1 else [])]
    name = f"bfloat16, FSDP on {sharing} devices" if sharing > 1 else "bfloat16"
    kill_tests[name] = runner.run(f"the kill test in {name}", [sys.executable, "-c", KILL_TEST, *mixed])

    torch = [options.torch_python, "-m", "benchmarks.gpu_check.with_torch"]
    contenders = list_contenders(size, sharing, torch, "cuda" if device["platform"] == "gpu" else "cpu")
    results = [runner.run(f"{each.name} in {each.precision}", each.command) for each in contenders]
    bare = {
        each.precision: result for each, result in zip(contenders, results, strict=True) if "JAX" in each.name
    }
    rows = [
        describe_training(each, result, bare.get(each.precision, {}), bare["float32"])
        for each, result in zip(contenders, results, strict=True)
    ]

    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    titles = [
        "Tool",
        "Precision",
        "Tokens per second",
        "Speedup over bare JAX",
        "Peak memory (MB)",
        "Last loss",
    ]
    parts = [
        f"Measured on {devices} x {device['kind']}, with {versions}.",
        *machine["notices"],
        as_table(
            ["Kill test", "Result"], [[name, describe_kill_test(each)] for name, each in kill_tests.items()]
        ),
        f"The model is a GPT of this size: `{job.SIZES[size]}`.",
        as_table(titles, rows),
    ]
    report = "\n\n".join(parts) + "\n"
    options.out.write_text(report)
    print(report)
    print(f"The table is in {options.out}.", file=sys.stderr)
    if "FAILED" in report or machine["notices"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()

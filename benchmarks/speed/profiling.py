"""Where the time of an update goes, by kind of operation: `python -m benchmarks.speed --profile`."""

import collections
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

import onward
from benchmarks.speed import jobs, turns
from benchmarks.speed.with_onward import loss

PRODUCTS = "Products and convolutions"
OPTIMIZER = "Optimizer"
COPIES = "Copies and transpositions"
OTHERS = "Other operations"
KINDS = (PRODUCTS, OPTIMIZER, COPIES, OTHERS)

_MOST_STEPS = 100
_COMPUTATION = re.compile(r"^%(\S+) .*?\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = .*? ([a-z-]+)\((.*)")
_END = "end: "  # Each operation has one event at its start, and one with this prefix at its end.


def kinds_of_operations(program: str) -> dict[str, str]:
    """Sorts the operations in a compiled program's text, except those that only hold others."""
    bodies = dict(_COMPUTATION.findall(program))
    kinds = {}
    for name, opcode, details in _INSTRUCTION.findall(program):
        if opcode in ("while", "conditional", "call"):
            continue
        called = "".join(bodies[each] for each in re.findall(r"calls=%([\w.-]+)", details))
        if opcode in ("dot", "convolution") or " dot(" in called or " convolution(" in called:
            kinds[name] = PRODUCTS
        elif "cond/branch" in details:  # The optimizer runs only if the gradients are finite.
            kinds[name] = OPTIMIZER
        elif "copy" in name or "transpose" in name:
            kinds[name] = COPIES
        else:
            kinds[name] = OTHERS
    return kinds


def starts_and_ends(trace: Path, kinds: dict[str, str]) -> Iterator[tuple[float, str, int]]:
    """Yields a time in nanoseconds, a kind, and the change in the number of its running operations."""
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for line in plane.lines:
            for event in line.events:
                kind = kinds.get(event.name.removeprefix(_END))
                if kind and event.name.startswith(_END):
                    yield event.end_ns, kind, -1
                elif kind:
                    yield event.start_ns, kind, 1


def seconds_by_kind(trace: Path, kinds: dict[str, str]) -> dict[str, float]:
    """Operations that run at the same time share that time equally."""
    seconds = dict.fromkeys(KINDS, 0.0)
    running: collections.Counter[str] = collections.Counter()
    before = 0.0
    for now, changed, change in sorted(starts_and_ends(trace, kinds)):
        for kind, count in (+running).items():
            seconds[kind] += (now - before) / 1e9 * count / (+running).total()
        running[changed] += change
        before = now
    return seconds


def main() -> None:
    from benchmarks.speed import torch_models

    job, folder, _ = turns.arguments()
    lora = jobs.LORA_RANK if job.model == "lora" else None
    trainer = onward.Trainer(
        torch_models.build(job.model), loss, onward.optimizer("adam", jobs.RATE), lora=lora
    )
    batch = next(jobs.batches(job, jobs.load(job, folder, "train")))
    steps = min(3 * job.turn, _MOST_STEPS)

    def train() -> float:
        began = time.perf_counter()
        jax.block_until_ready([trainer.step(batch) for _ in range(steps)])
        return time.perf_counter() - began

    train()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as traces:
        with jax.profiler.trace(traces, profiler_options=options):
            total = train()
        core = trainer._core
        compiled = core.compiled_for(batch)
        program = compiled.update.lower(*core.inputs_for(compiled, batch)).compile().as_text()
        [trace] = Path(traces).rglob("*.xplane.pb")
        seconds = seconds_by_kind(trace, kinds_of_operations(program))
    positions = batch["x_mask"].shape[1] if job.widths else 1
    flops = job.flops(positions) * steps
    shares = {kind: each / total for kind, each in seconds.items()}
    turns.report(**shares, product_flops=flops / seconds[PRODUCTS])


if __name__ == "__main__":
    main()

"""A profile's summary, and what it takes from the trace."""

import dataclasses
import gzip
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.logs.formatting import format_amount, format_facts, format_table
from onward.logs.jsonl import to_json
from onward.utils.files import write_atomically

TRACE_NAME = "perfetto_trace.json.gz"
SUMMARY_NAME = "summary.json"
_OPERATIONS_SHOWN = 10
_INSTRUCTION = re.compile(r"(?m)^\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_SCAFFOLDING = re.compile(r"(cond|while|body|closed_call|_one_update|propose)$|branch_")
_CONTAINERS = {"while", "conditional", "call"}  # Their time is that of the operations inside them.


@dataclass(frozen=True)
class Profile:
    steps: list[int]
    devices: str
    compile_seconds: float
    seconds_per_update: dict[str, float | None]  # None for what didn't happen in these steps.
    periodic: dict[str, dict[str, float]]  # What one log row or save takes, and the updates between two.
    evaluation_seconds: float
    flops_per_update: float
    flops_per_second: float | None
    operations: list[dict[str, Any]]
    trace: str

    def write(self) -> None:
        write_atomically(Path(self.trace).with_name(SUMMARY_NAME), to_json(dataclasses.asdict(self)).encode())

    def __str__(self) -> str:
        total = sum(part or 0 for part in self.seconds_per_update.values())
        facts = {
            "profile": f"steps {self.steps[0]:,} to {self.steps[1]:,}, on {self.devices}",
            "compiling": f"{self.compile_seconds:.2f} s",
            "one update": f"{1000 * total:.3f} ms",
        }
        for name, part in self.seconds_per_update.items():
            facts[f"  {name}"] = "none in these steps"
            if part is not None:
                facts[f"  {name}"] = f"{1000 * part:.3f} ms ({part / total:.0%})"
        for name, each in self.periodic.items():
            facts[f"  {name}"] += f", from {1000 * each['seconds']:.3g} ms every {each['every']:,} updates"
        if self.evaluation_seconds > 0.005:
            facts["evaluation"] = f"{self.evaluation_seconds:.2f} s, with callbacks and histograms"
        reached = f", at {format_amount(self.flops_per_second or 0, 'FLOP/s')} while computing"
        facts["arithmetic"] = f"{format_amount(self.flops_per_update, 'FLOP')} per update{reached}"
        facts["trace"] = f"{self.trace}\nOpen it at ui.perfetto.dev, or in chrome://tracing."
        rows = [
            {"share": f"{each['share']:.0%}", "ms": 1000 * each["seconds_per_update"]}
            | {name: each[name] for name in ("operation", "result", "source")}
            for each in self.operations
        ]
        return format_facts(facts) + (f"\n\n{format_table(rows)}" if rows else "")


def newest_trace(folder: Path) -> Path:
    return max(folder.glob(f"plugins/profile/*/{TRACE_NAME}"), key=lambda file: file.stat().st_mtime_ns)


def costliest_operations(trace: Path, program: str, steps: int) -> list[dict[str, Any]]:
    """The update's, with their time summed over threads and devices. `program` is its optimised HLO."""
    instructions = {match[1]: match.groups()[1:] for match in _INSTRUCTION.finditer(program)}
    module = program.split(maxsplit=2)[1].rstrip(",")
    with gzip.open(trace) as file:
        events = json.load(file)["traceEvents"]
    microseconds: Counter[str] = Counter()
    for event in events:
        about = event.get("args", {})
        name = about.get("hlo_op", event.get("name"))  # A TPU names the event itself after the operation.
        is_ours = name in instructions and about.get("hlo_module", module) == module
        if is_ours and instructions[name][1] not in _CONTAINERS:
            microseconds[name] += event.get("dur", 0)
    return [
        {
            "operation": name,
            "result": re.sub(r"\{[^}]*\}", "", instructions[name][0])[:40],
            "source": _source(instructions[name][2]),
            "seconds_per_update": spent / 1e6 / steps,
            "share": spent / (microseconds.total() or 1),
        }
        for name, spent in microseconds.most_common(_OPERATIONS_SHOWN)
    ]


def _source(instruction: str) -> str:
    """JAX's name for it, such as `backward: encoder/dot_general`."""
    match = re.search(r'op_name="([^"]*)"', instruction)
    if not match:
        return ""
    parts = re.sub(r"\w+\(|\)", "", match[1].partition("/")[2]).split("/")
    own = [part for part in parts if part and not _SCAFFOLDING.match(part)]
    name = "/".join(own[-3:])
    if "transpose(" in match[1]:
        return f"backward: {name}"
    return f"forward: {name}" if "jvp(" in match[1] else name

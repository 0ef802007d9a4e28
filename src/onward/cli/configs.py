"""The commands that try a config out, and keep no run: `inspect` and `profile`."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.common import ConfigAndOverrides, DataDir, Devices, Json, print_result, with_data_dir
from onward.config.runtime import read_devices
from onward.errors import listing
from onward.logs.formatting import format_amount, format_facts, format_table, format_value
from onward.utils.processes import stdout_to_stderr

_BARS = "▁▂▃▄▅▆▇█"
_MARKS = "⟦⟧"
_TEXTS_SHOWN = 12
_LONGEST_PIECE = 400
_GRADIENT_PROBLEMS = {
    "none": "The loss doesn't depend on these parameters, so they can't learn",
    "zero": (
        "These parameters have a zero gradient on the first batches, which is normal before a layer that is "
        "initialized to zero"
    ),
    "not finite": "These parameters have a NaN or infinite gradient",
}


def profile(
    arguments: ConfigAndOverrides,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000, help="How many training steps to trace.")
    ] = 20,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder to write the trace and its summary to. Default: profiles/<config name>.",
        ),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Profile a few training steps, and show where the time goes.

    After 5 warm-up steps, the next steps are traced. The summary shows the time spent on compiling, waiting
    for data, computing, logging and saving, and lists the most expensive operations. You can open the trace
    at ui.perfetto.dev.

    The steps belong to a temporary run without evaluation or callbacks, which is deleted afterwards. To
    profile part of a real run, train with a setting such as `log.profile=100-120`.

    \b
    Example:
      onward profile config.yaml --steps 50
    """
    from onward.config.jobs import job_from_arguments

    job, name = job_from_arguments(with_data_dir(arguments, data_dir), read_devices(devices))

    from onward.tools import profile as tool

    with stdout_to_stderr():
        found = tool.profile(job, steps, (out or Path("profiles", name)).expanduser())
    print_result(dataclasses.asdict(found), lambda _: str(found), as_json)


def inspect(
    arguments: ConfigAndOverrides,
    pictures: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Also save the images and masks of the first batches in this folder, as PNG files.",
        ),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Check a config's data, model and cost without training.

    Shows the first three batches as the loss will receive them, after preprocessing, augmentation and
    padding. It also shows each parameter's shape, sharding and gradient norm, the learning rate schedule, and
    the FLOPs and memory that one training step needs. No run folder is created.

    For text, the first batch is also shown as text, with the tokens that count in the loss marked.

    \b
    Example:
      onward inspect config.yaml optimizer.schedule=cosine
    """
    from onward.config.jobs import job_from_arguments

    job, _ = job_from_arguments(with_data_dir(arguments, data_dir), read_devices(devices))

    from onward.tools import inspect as tool

    with stdout_to_stderr():
        found = tool.inspect(job, pictures)
    print_result(found, _format_inspection, as_json)


def _format_inspection(found: dict[str, Any]) -> str:
    source = f"{found['examples']:,} examples" if found["examples"] else "a stream or batched data"
    batches = _format_batches(found["batches"])
    sections = [f"The first batches of {found['total_steps']:,}, from {source}\n{batches}"]
    if found["text"]:
        sections.append(_format_text(found["text"]))
    if found["pictures"]:
        sections.append(f"Saved images: {listing(found['pictures'])}")
    sections.append(_format_parameters(found["parameters"], found["devices"]))
    sections.append(_format_learning_rate(found["learning_rate"]))
    if found["buckets"]:
        sections.append(_format_buckets(found["buckets"]))
    if found["packing"]:
        sections.append(_format_packing(found["packing"], found["examples"]))
    sections.append(_format_cost(found["update"]))
    return "\n\n".join(sections)


def _format_shape(shape: list[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _format_batches(batches: list[dict[str, Any]]) -> str:
    rows = []
    for batch in batches:
        for field in batch["fields"]:
            values = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in field["values"]]
            texts = {"shape": _format_shape(field["shape"]), "values": " ".join(values)}
            rows.append({"batch": batch["step"], **field, **texts})
    return format_table(rows)


def _format_text(examples: list[dict[str, Any]]) -> str:
    lines = ["The first batch as text"]
    if any(piece["counted"] for example in examples for piece in example["pieces"]):
        lines[0] += f". The tokens between {_MARKS[0]} and {_MARKS[1]} count in the loss"
    for example in examples[:_TEXTS_SHOWN]:
        label = f", label {_escaped(example['label'])}" if "label" in example else ""
        lines.append(f"row {example['row'] + 1}{label}: {''.join(map(_format_piece, example['pieces']))}")
    if len(examples) > _TEXTS_SHOWN:
        lines.append(f"To see the other {len(examples) - _TEXTS_SHOWN:,} examples, add --json.")
    return "\n".join(lines)


def _format_piece(piece: dict[str, Any]) -> str:
    text = piece["text"]
    if len(text) > _LONGEST_PIECE:
        kept = _LONGEST_PIECE // 2
        text = f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"
    return f"{_MARKS[0]}{_escaped(text)}{_MARKS[1]}" if piece["counted"] else _escaped(text)


def _escaped(text: str) -> str:
    """Spells out line breaks, invisible characters and the marks, so that no text can pose as another."""
    return "".join(each if each.isprintable() and each not in _MARKS else ascii(each)[1:-1] for each in text)


def _format_packing(packing: dict[str, Any], examples: int) -> str:
    rows = f"{packing['rows']:,} rows of {packing['length']:,} tokens"
    return f"Packing: {examples:,} examples fill {rows} to {packing['fill_rate']:.1%}"


def _format_parameters(arrays: list[dict[str, Any]], devices: str) -> str:
    rows = []
    sizes: Counter[str] = Counter()
    for array in arrays:
        row = {name: array[name] for name in ("name", "shape", "dtype", "size", "kind")}
        row["shape"] = _format_shape(array["shape"])
        axes = [axis or "-" for axis in array["sharding"] or ()]
        row["sharding"] = " x ".join(axes) or "replicated"
        has_norm = array["gradient"] == "ok"
        row["gradient"] = format_value(array["gradient_norm"]) if has_norm else array["gradient"]
        rows.append(row)
        sizes[array["kind"]] += array["size"]
    totals = f"{sizes['trained']:,} trained, {sizes['frozen']:,} frozen and {sizes['buffer']:,} in buffers"
    lines = [f"Parameters: {totals}, on {devices}", format_table(rows)]
    for problem, explanation in _GRADIENT_PROBLEMS.items():
        names = [array["name"] for array in arrays if array["gradient"] == problem]
        if names:
            lines.append(f"{explanation}: {listing(names)}.")
    return "\n".join(lines)


def _format_learning_rate(samples: list[dict[str, Any]]) -> str:
    rates = [sample["lr"] for sample in samples]
    if not rates:
        return "Learning rate: unknown, because it is set inside the optimizer"
    if len(set(rates)) == 1:
        return f"Learning rate: {rates[0]:.4g} throughout"
    peak = max(rates)
    curve = ""
    for rate in rates:
        is_drawable = peak != 0 and 0 <= rate <= peak
        curve += _BARS[round(rate / peak * (len(_BARS) - 1))] if is_drawable else "?"
    quarters = [(len(rates) - 1) * quarter // 4 for quarter in range(5)]
    rows = [samples[index] for index in sorted({*quarters, rates.index(peak)})]
    return f"Learning rate\n{curve}\n{format_table(rows)}"


def _format_buckets(buckets: dict[str, Any]) -> str:
    widths = "; ".join(f"{name} is padded to {listing(each, 20)}" for name, each in buckets["widths"].items())
    rows = []
    for bucket in buckets["used"]:
        row = {f"padded length of {name}": width for name, width in bucket["widths"].items()}
        rows.append(row | {"batches": bucket["batches"], "padding": f"{bucket['padding']:.1%}"})
    padding = f"{buckets['padding']:.1%} of the first {buckets['batches']:,} batches is padding"
    return f"Length buckets: {widths}. {padding}\n{format_table(rows)}"


def _format_cost(cost: dict[str, Any]) -> str:
    state = format_amount(cost["state_bytes"], "B")
    working = format_amount(cost["working_bytes"], "B")
    total = format_amount(cost["total_bytes"], "B")
    facts = {
        "arithmetic": f"{format_amount(cost['flops'], 'FLOP')} in matrix products and convolutions",
        "memory": (
            f"{total} on each device: {state} for the training state, and {working} of temporary memory"
        ),
    }
    return f"Cost of one training step, on the first batch\n{format_facts(facts)}"

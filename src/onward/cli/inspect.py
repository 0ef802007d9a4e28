"""`onward inspect`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.options import ConfigAndOverrides, DataDir, Devices, Json, data_override
from onward.errors import listing
from onward.logs.formatting import format_amount, format_facts, format_table, format_value, printable
from onward.logs.jsonl import to_json

_BARS = "▁▂▃▄▅▆▇█"
_VERDICTS = {
    "none": "The loss doesn't depend on these, so they can't learn",
    "zero": "These get a gradient of zero so far, which a weight that starts at zero can explain",
    "not finite": "These get a gradient that isn't finite",
}


def inspect(
    arguments: ConfigAndOverrides,
    pictures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the batches' pictures there, as PNG files.")
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
    json: Json = False,
) -> None:
    """Show a config's first batches, parameters, learning rate and cost, without training."""
    from onward.config.jobs import job_from_arguments
    from onward.config.runtime import read_devices

    job, _ = job_from_arguments([*arguments, *data_override(data_dir)], read_devices(devices))

    from onward.tools import inspect as tool

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        found = tool.inspect(job, pictures)
    print(to_json(found) if json else printable("\n\n".join(_sections(found))))


def _sections(found: dict[str, Any]) -> Iterator[str]:
    size = f"{found['examples']:,} examples" if found["examples"] else "a stream"
    yield f"The first batches of {found['total_steps']:,}, from {size}\n" + format_table(
        [
            {"batch": batch["step"], **field, "shape": _shape(field), "values": _values(field)}
            for batch in found["batches"]
            for field in batch["fields"]
        ]
    )
    if found["pictures"]:
        yield f"Pictures: {listing(found['pictures'])}"
    yield _parameters(found["parameters"], found["devices"])
    yield _rates(found["learning_rate"])
    if buckets := found["buckets"]:
        widths = "; ".join(f"{name} to {listing(each, 20)}" for name, each in buckets["widths"].items())
        rows = [
            {f"width of {name}": width for name, width in used["widths"].items()}
            | {"batches": used["batches"], "padding": f"{used['padding']:.1%}"}
            for used in buckets["used"]
        ]
        share = f"{buckets['padding']:.1%} of the first {buckets['batches']:,} batches is padding"
        yield f"Buckets: {widths}. {share}\n{format_table(rows)}"
    cost = found["update"]
    state, working, total = (
        format_amount(cost[f"{name}_bytes"], "B") for name in ("state", "working", "total")
    )
    yield "One update, on the first batch\n" + format_facts(
        {
            "arithmetic": f"{format_amount(cost['flops'], 'FLOP')} in matrix products and convolutions",
            "memory": f"{total} on each device, of which {state} is state and {working} working space",
        }
    )


def _shape(array: dict[str, Any]) -> str:
    return " x ".join(map(str, array["shape"])) or "scalar"


def _values(field: dict[str, Any]) -> str:
    return " ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in field["values"])


def _parameters(arrays: list[dict[str, Any]], devices: str) -> str:
    rows = [
        {name: each[name] for name in ("name", "shape", "dtype", "size", "kind")}
        | {
            "shape": _shape(each),
            "sharding": " x ".join(axis or "-" for axis in each["sharding"] or ()) or "whole",
            "gradient": format_value(each["gradient_norm"]) if each["gradient"] == "ok" else each["gradient"],
        }
        for each in arrays
    ]
    kinds = dict.fromkeys(("trained", "frozen", "buffer"), 0)
    for each in arrays:
        kinds[each["kind"]] += each["size"]
    sizes = f"{kinds['trained']:,} trained, {kinds['frozen']:,} frozen and {kinds['buffer']:,} in buffers"
    lines = [f"Parameters: {sizes}, on {devices}", format_table(rows)]
    for verdict, text in _VERDICTS.items():
        if names := [each["name"] for each in arrays if each["gradient"] == verdict]:
            lines.append(f"{text}: {listing(names)}.")
    return "\n".join(lines)


def _rates(samples: list[dict[str, Any]]) -> str:
    rates = [sample["lr"] for sample in samples]
    if len(set(rates)) < 2:
        constant = f"{rates[0]:.4g} throughout" if rates else "inside the optimizer, so not known"
        return f"Learning rate: {constant}"
    peak = max(rates)
    curve = "".join(_BARS[round(rate / peak * 7)] if 0 <= rate <= peak and peak else "?" for rate in rates)
    places = {0, rates.index(peak), *((len(rates) - 1) * quarter // 4 for quarter in range(5))}
    return f"Learning rate\n{curve}\n{format_table([samples[place] for place in sorted(places)])}"

"""The commands that use a run's checkpoints: `eval`, `predict`, `prune` and `export`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli import common
from onward.cli.common import Checkpoint, DataDir, Devices, Json, Overrides, Run, print_note, print_result
from onward.config.runtime import read_devices
from onward.errors import UsageError, listing, suggest
from onward.logs.formatting import format_facts, format_metrics, format_table
from onward.logs.jsonl import Row
from onward.utils.processes import stdout_to_stderr

_EXPORTS = ("train-step", "predict", "weights", "hub", "adapter")
_PLATFORMS = ("cpu", "cuda", "tpu")


def evaluate(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    as_json: Json = False,
    per_example: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also write the loss and metrics of each example to this .csv or .npz file."
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Evaluate each new checkpoint as it appears, until the run ends.")
    ] = False,
    log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The .jsonl file that --watch appends its results to. Default: RUN/evaluations.jsonl.",
        ),
    ] = None,
    patience: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="How long --watch waits for an interrupted or failed run to be restarted. Default: 30 "
            "seconds.",
        ),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
) -> None:
    """Evaluate a checkpoint on the run's evaluation datasets.

    Prints the loss and the metrics for each dataset. To add or replace a dataset, give an override such as
    `data.eval.test=test.npz`. To evaluate the EMA (exponential moving average) of the weights, add
    `eval.ema=true`.

    With `--watch`, the command follows a run that is still training and evaluates each new checkpoint, so
    training doesn't have to pause for evaluation.

    \b
    Example:
      onward eval runs/first --checkpoint best data.eval.test=test.npz
    """
    overrides = common.with_data_dir(overrides, data_dir)
    chosen = read_devices(devices)
    if watch and (per_example or checkpoint != "latest"):
        raise UsageError(
            "--watch evaluates every checkpoint, so it can't be combined with --checkpoint or "
            "--per-example. Remove them, or remove --watch."
        )
    if not watch and (log or patience):
        raise UsageError("--log and --patience only apply with --watch. Add --watch, or remove them.")

    from onward.config import trained
    from onward.tools.watch import Watcher

    if watch:
        seconds = _read_patience(patience or "30 seconds")
        for row in Watcher(run, overrides, chosen, log).rows(seconds):
            print_result(row, _format_watched, as_json)
            sys.stdout.flush()
    else:
        with stdout_to_stderr():
            metrics = trained.evaluate(run, overrides, checkpoint, chosen, per_example)
        print_result(metrics, _format_evaluation, as_json)


def _read_patience(text: str) -> float:
    from onward.duration import parse_span

    try:
        return parse_span(text, "second").seconds or 0
    except UsageError as error:
        raise UsageError(f"--patience: {error}") from None


def _format_watched(row: Row) -> str:
    return f"step {row['step']:,}  {format_metrics(row)}"


def _format_evaluation(metrics: dict[str, Any]) -> str:
    import numpy as np

    texts = {}
    for name, value in metrics.items():
        if isinstance(value, float):
            texts[name] = f"{value:.6g}"
            continue
        if np.isfinite(value).all() and (value % 1 == 0).all():
            value = value.astype(int)
        texts[name] = np.array2string(value, precision=4, max_line_width=200)
    return format_facts(texts)


def predict(
    run: Run,
    inputs: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="The data to predict on: a file, folder, glob pattern or URL."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The .csv, .jsonl, .npz or .npy file to write to.")
    ],
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    devices: Devices = None,
) -> None:
    """Run a trained model on new data, and save the predictions.

    The input is read and preprocessed in the same way as the training data. The output has one row for each
    example, in the order of the input.

    Predictions come from the config's `predict` function, which defaults to calling the model on the field
    `x`. If the function returns a dict, its keys become the names of the arrays or columns. For a run that
    was trained on a table or on images, a CSV file also has each example's id.

    For a classifier without its own `predict` function, a .csv or .npz file also has each example's class and
    the probability of each class. For a language model, a .csv or .jsonl file has each prompt and its
    generated completion. Set the length with an override such as `generate.max_new_tokens=200`.

    \b
    Example:
      onward predict runs/first inputs.npy --out predictions.csv
    """
    from onward.config import trained

    rows = trained.predict(run, overrides or [], checkpoint, read_devices(devices), inputs, out)
    noun = "prediction" if rows == 1 else "predictions"
    print(f"Wrote {rows:,} {noun} to {out}.", file=sys.stderr)


def prune(
    run: Run,
    overrides: Overrides = None,
    fractions: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="Comma-separated fractions of the weights to prune, each from 0 to 1. Every fraction "
            "starts from the original weights.",
        ),
    ] = "0,0.5,0.75,0.9",
    by: Annotated[
        str | None,
        typer.Option(
            metavar="weight|unit",
            help="What to prune: the smallest weights of each unit (weight), or the whole units with the "
            "smallest norm (unit).",
        ),
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="A name pattern for the kernels to prune. Can be given more than once."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="A name pattern for kernels that are not pruned, such as the output layer. Can be given "
            "more than once.",
        ),
    ] = None,
    checkpoint: Checkpoint = "latest",
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Save the pruned model for each fraction in this folder, as a safetensors file.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure how magnitude pruning affects a trained model.

    For each fraction, the smallest weights of a checkpoint are set to zero, and the result is evaluated on
    the run's evaluation datasets. The run itself is not changed.

    If the run was trained with targeted dropout, `--by`, `--match` and `--exclude` default to those settings.
    Otherwise, every dense and convolution kernel is pruned by weight.

    \b
    Example:
      onward prune runs/first --fractions 0,0.5,0.9 --exclude head
    """
    numbers = _read_fractions(fractions)
    options = {"by": by, "match": match, "exclude": exclude}
    choices = {name: value for name, value in options.items() if value}

    from onward.tools import prune as tool

    with stdout_to_stderr():
        kernels, rows = tool.prune(run, overrides or [], checkpoint, numbers, choices, out)
    saved = f" Saved the weights in {out}." if out else ""
    print_note(f"Pruned {listing(kernels)}.{saved}")
    print_result(rows, format_table, as_json)


def _read_fractions(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        fractions = [float(part) for part in text.replace(",", " ").split()]
        if fractions and all(0 <= fraction <= 1 for fraction in fractions):
            return list(dict.fromkeys(fractions))
    raise UsageError(f"--fractions: expected numbers from 0 to 1, as in 0,0.5,0.9, but got {text!r}.")


def export(
    place: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG|RUN",
            help="A run folder or the URL of its mirror. Give a config file instead to export an untrained "
            "model.",
        ),
    ],
    what: Annotated[
        str,
        typer.Option(
            metavar="|".join(_EXPORTS),
            help="What to export: the training step, the prediction function with its weights, only the "
            "weights, a folder for Hugging Face Transformers, or a LoRA adapter for PEFT.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="Where to write the export: a file for predict and weights, and otherwise a folder.",
        ),
    ],
    overrides: Overrides = None,
    platform: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(_PLATFORMS),
            help="The hardware to export for, which this machine doesn't need to have. Default: all three "
            "for predict, and this machine's for train-step.",
        ),
    ] = None,
    checkpoint: Checkpoint = "latest",
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace the file or the earlier export at --out, if there is one."),
    ] = False,
    data_dir: DataDir = None,
    devices: Devices = None,
) -> None:
    """Export a model or its training step for use without Onward.

    `--what weights` writes a safetensors file. `--what predict` writes one `jax.export` file that holds the
    prediction function and the weights, and accepts any batch size. The file also describes the class names
    and how to encode a table or an image. `--what train-step` writes a folder with the forward pass, the
    backward pass and the update as one program, along with its inputs.

    For a Transformers model, `--what hub` writes a folder that `from_pretrained` loads, with the tokenizer
    and the class names. For a run with `lora`, `--what adapter` writes a folder that PEFT loads.

    Exporting `predict` or `train-step` needs Onward's `export` extra. To export the EMA (exponential moving
    average) of the weights, except with `train-step`, add `eval.ema=true`.

    \b
    Example:
      onward export runs/first --what weights --out first.safetensors
    """
    if platform == "gpu":
        platform = "cuda"
    if what not in _EXPORTS:
        raise UsageError(f"--what: {what!r} is unknown. {suggest(what, _EXPORTS)}")
    if platform is not None and platform not in _PLATFORMS:
        raise UsageError(f"--platform: {platform!r} is unknown. {suggest(platform, _PLATFORMS)}")
    if devices and what != "train-step":
        raise UsageError(f"--devices has no effect on --what {what}. Remove it.")
    if platform and what not in ("train-step", "predict"):
        raise UsageError(f"--platform has no effect on --what {what}. Remove it.")

    from onward.tools.export import subjects, write

    overrides = common.with_data_dir(overrides, data_dir)
    subject = subjects.Subject(place, overrides, checkpoint, read_devices(devices))
    default_platforms = _PLATFORMS if what == "predict" else []
    platforms = [platform] if platform else default_platforms
    with stdout_to_stderr():
        notes = write.export(subject, what, platforms, Path(os.path.abspath(out.expanduser())), overwrite)
    print_note("\n".join([f"Wrote {out}.", *notes]))

"""The page: tables in HTML, and charts that Plotly draws from data inside it."""

import base64
import hashlib
import html
import importlib.resources
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from onward.logs.formatting import format_seconds, format_value
from onward.logs.jsonl import to_json
from onward.tools.report.runs import SPEED, Run, differing_settings, scored_metrics, thinned
from onward.utils.extras import require
from onward.version import __version__

_MARK = '<!doctype html>\n<meta name="generator" content="Onward'
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b52ab", "#6b6b6b")
# These are Plotly's line styles, each with the nearest style of a CSS border.
_DASHES = {"solid": "solid", "dash": "dashed", "dot": "dotted", "dashdot": "double"}
_TITLES = {
    SPEED: "throughput, in examples per second",
    "perf/data_wait": "share of the time spent waiting for data",
}


def is_report(path: Path) -> bool:
    """Whether the file begins as the pages that `render` returns do."""
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK.encode()


def render(runs: Sequence[Run]) -> str:
    """Returns the HTML of a page that compares `runs`, with its scripts and styles inside it."""
    assets = importlib.resources.files("onward.tools.report")
    plotly = require("plotly.offline", "report", "A report").get_plotlyjs()
    script = (assets / "page.js").read_text("utf-8")
    metrics = sorted({metric for run in runs for metric in run.curves}, key=_chart_order)
    lines = [{"name": run.name, **_style(index), "restarts": run.restarts} for index, run in enumerate(runs)]
    charts = []
    for metric in metrics:
        curves = [_curve(run, metric) for run in runs]
        charts.append({"title": _TITLES.get(metric, metric), "curves": curves})
    title = html.escape(runs[0].name) if len(runs) == 1 else f"{len(runs):,} runs"
    # No name can end the script element that holds the data, and only these two scripts may run.
    content = to_json({"runs": lines, "charts": charts}).replace("<", "\\u003c")
    hashes = f"{_script_hash(plotly)} {_script_hash(script)}"
    return f"""{_MARK} {__version__}">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:">
<title>{title} · Onward</title>
<style>{(assets / "page.css").read_text("utf-8")}</style>
<h1>{title}</h1>
{_summary(runs)}
{_settings(runs)}
<h2>Curves</h2>
<p class="note">◇ marks a restart, and ✕ marks a NaN or infinite value.
Drag to zoom in, and double-click to zoom out.
<label><input type="checkbox" id="log-scale"> Logarithmic scale</label></p>
<div id="charts">{"" if metrics else "<p>Nothing has been logged yet.</p>"}</div>
<script type="application/json" id="data">{content}</script>
<script>{plotly}</script>
<script>{script}</script>
"""


def _script_hash(script: str) -> str:
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _chart_order(metric: str) -> tuple[bool, bool, bool, str, bool]:
    """Puts a metric's sets side by side, with the loss first and the machine's own figures last."""
    group, _, name = metric.partition("/")
    is_perf = group == "perf"
    has_no_set = not is_perf and not name
    return is_perf, has_no_set, name != "loss", _TITLES.get(metric, name or group), group != "train"


def _style(index: int) -> dict[str, str]:
    cycle, colour = divmod(index, len(_COLOURS))
    return {"colour": _COLOURS[colour], "dash": list(_DASHES)[cycle % len(_DASHES)]}


def _curve(run: Run, metric: str) -> dict[str, object] | None:
    if metric not in run.curves:
        return None
    steps, values = thinned(run.curves[metric])
    finite = np.isfinite(values)

    def on_the_curve(places: list[int] | np.ndarray) -> dict[str, object]:
        heights = np.interp(places, steps[finite], values[finite]) if finite.any() else np.zeros(len(places))
        return {"x": np.asarray(places, int), "y": heights}

    line = {"x": steps.astype(int), "y": [float(f"{value:.6g}") for value in values]}
    return {"line": line, "restarts": on_the_curve(run.restarts), "gaps": on_the_curve(steps[~finite])}


def _summary(runs: Sequence[Run]) -> str:
    scored = scored_metrics(runs)
    scores = {metric: [run.best(metric, mode) for run in runs] for metric, mode in scored.items()}
    rows = []
    for index, run in enumerate(runs):
        reason = html.escape(run.status["reason"] or "")
        why = f'<small class="reason" title="{reason}">{reason}</small>'
        switch = f'<input type="checkbox" data-run="{index}" checked>'
        speed = "" if run.speed is None else f"{run.speed:,.0f}"
        cells = [
            f"<th><label>{switch} {_label(index, run)}</label></th>",
            f'<td class="text">{html.escape(run.status["state"])} {why}</td>',
            f"<td>{run.step:,} <small>of {run.record.total_steps:,}</small></td>",
            *(_score(found[index], found, scored[metric]) for metric, found in scores.items()),
            f"<td>{speed}</td><td>{format_seconds(run.seconds)}</td><td>{len(run.restarts)}</td>",
        ]
        rows.append("".join(cells))
    bests = [f"{'lowest' if mode == 'min' else 'highest'} {metric}" for metric, mode in scored.items()]
    return _table("runs", ["run", "state", "step", *bests, "examples/s", "time", "restarts"], rows)


def _score(own: tuple[float, int] | None, everyones: list[tuple[float, int] | None], mode: str) -> str:
    if own is None:
        return "<td></td>"
    values = [each[0] for each in everyones if each]
    best = min(values) if mode == "min" else max(values)
    tag = "b" if len(values) > 1 and own[0] == best else "span"
    return f"<td><{tag}>{format_value(own[0])}</{tag}> <small>at step {own[1]:,}</small></td>"


def _settings(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        return ""
    differing = differing_settings(runs)
    if not differing:
        return '<h2>Settings that differ</h2><p class="note">All runs have the same settings.</p>'
    rows = []
    for index, run in enumerate(runs):
        row = f"<th>{_label(index, run)}</th>"
        for values in differing.values():
            value = values[index]
            text = "<small>not set</small>" if value is None else html.escape(value)
            row += f'<td class="text">{text}</td>'
        rows.append(row)
    return f"<h2>Settings that differ</h2>{_table('settings', ['run', *differing], rows)}"


def _label(index: int, run: Run) -> str:
    style = _style(index)
    line = _DASHES[style["dash"]]
    return f'<i style="border-top: 3px {line} {style["colour"]}"></i>{html.escape(run.name)}'


def _table(name: str, headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{html.escape(heading)}</th>" for heading in headings)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scrolls">{table}</div>'

"""Lays out the timings as `docs/design/performance.md` shows them."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed import jobs
from benchmarks.speed.timing import Timing

BARE, ONWARD, START, RESTART = "bare `jax.jit` loop", "`onward train`", "start", "restart"

_START_FORMS = ("{:.1f} s", "({:.1f} s on a restart)")

Rounds = dict[str, list[Timing]]


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_summary(results: dict[str, Rounds]) -> None:
    _print_head("Model", f"Speedup over a {BARE}", "Speedup over the faster of Keras and Lightning")
    for job, rounds in results.items():
        if job == "padded":
            continue
        leads = {name: statistics.median(_leads(rounds, name)) for name in _tools(rounds)}
        peers = [name for name in leads if name.startswith(("Keras", "Lightning")) and "tuned" not in name]
        _print_row(jobs.JOBS[job].title, f"{leads[BARE]:.2f}", f"{min(leads[name] for name in peers):.2f}")


def print_table(job: jobs.Job, rounds: Rounds, rate: float, folder: Path) -> None:
    points = jobs.load(job, folder, "train")["x_mask"].sum(1).mean() if job.widths else 1
    flops = 6 * job.multiply_adds * points  # The backward pass has twice the forward's products.
    print(f"\n### {job.title}")
    speed_titles = ["Examples/s", f"Speedup of {ONWARD}", "Share of peak"]
    _print_head("Tool", *speed_titles, "Time to first update", "Memory (MiB)", "Loss")
    for name in sorted(_tools(rounds), key=lambda name: name != ONWARD):
        speeds = [job.batch_size / _pace(each) for each in rounds[name]]
        # A callback first reports after a lap, so Onward's starts come from runs of one update.
        starts = {ONWARD: [rounds[START], rounds[RESTART]], "`Trainer.fit`": []}.get(name, [rounds[name]])
        seconds = [statistics.median(each.seconds_to_start for each in runs) for runs in starts if runs]
        _print_row(
            name,
            f"{statistics.median(speeds):,.0f}",
            spread(_leads(rounds, name), ".2f") if name != ONWARD else "",
            f"{statistics.median(speeds) * flops / rate:.0%}",
            " ".join(form.format(each) for form, each in zip(_START_FORMS, seconds, strict=False)),
            f"{statistics.median(each.mebibytes for each in rounds[name]):.0f}",
            f"{rounds[name][0].loss:.2f}",
        )


def _tools(rounds: Rounds) -> list[str]:
    return [name for name in rounds if name not in (START, RESTART)]


def _pace(timing: Timing) -> float:
    return timing.seconds_per_update or math.nan


def _leads(rounds: Rounds, name: str) -> list[float]:
    """Onward's speed over this tool's, in each round."""
    return [_pace(theirs) / _pace(ours) for ours, theirs in zip(rounds[ONWARD], rounds[name], strict=True)]


def _print_head(*titles: str) -> None:
    print()
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")

"""Lays out the results as `docs/design/performance.md` shows them."""

import statistics
from pathlib import Path

from benchmarks.ratios import spread
from benchmarks.speed import jobs
from benchmarks.speed.contest import BARE_JAX, LIGHTNING, ONWARD, ONWARD_FLAX, Result, fastest_peer, speedup
from benchmarks.speed.profiling import KINDS

Results = dict[str, Result]


def print_summary(by_job: dict[str, Results]) -> None:
    titles = [
        "Job",
        "Fastest peer",
        "Speedup over it",
        "The same, with a Flax model",
        "Speedup over a bare JAX loop",
    ]
    _print_head(*titles, "Memory over the peer's", "Seconds to start: new, resumed, Lightning")
    for name, results in by_job.items():
        peer = fastest_peer(results)
        has_flax = ONWARD_FLAX in results
        starts = [results[ONWARD].starts, results[ONWARD].restarts, results[LIGHTNING].starts]
        _print_row(
            jobs.JOBS[name].title,
            peer,
            str(speedup(results, ONWARD, peer)),
            str(speedup(results, ONWARD_FLAX, peer)) if has_flax else "",
            str(speedup(results, ONWARD_FLAX, BARE_JAX)) if has_flax else "",
            f"{results[ONWARD].mebibytes / results[peer].mebibytes:.2f}",
            ", ".join(f"{statistics.median(each):.1f}" for each in starts),
        )


def print_details(job: jobs.Job, results: Results, peak_flops: float, folder: Path) -> None:
    points = jobs.load(job, folder, "train")["x_mask"].sum(1).mean() if job.widths else 1
    flops = job.flops(points)
    print(f"\n{job.title}, after {len(results[ONWARD].turns)} rounds:")
    _print_head(
        "Tool", "Milliseconds per update", "Share of peak", "Onward's speedup", "Start, s", "MiB", "Loss"
    )
    for tool, result in results.items():
        seconds = statistics.geometric_mean(result.turns.values()) / job.turn
        _print_row(
            tool,
            f"{1000 * seconds:.4g}",
            f"{flops / seconds / peak_flops:.0%}",
            "" if tool == ONWARD else str(speedup(results, ONWARD, tool)),
            ", ".join(spread(each, ".1f") for each in [result.starts, result.restarts] if each),
            f"{result.mebibytes:,.0f}",
            f"{result.loss:.3f}",
        )


def print_profiles(by_job: dict[str, dict[str, float]], peak_flops: float) -> None:
    _print_head("Job", *KINDS, "Between operations", "Speed of the products over the peak")
    for name, profile in by_job.items():
        shares = [profile[kind] for kind in KINDS]
        cells = [*shares, 1 - sum(shares), profile["product_flops"] / peak_flops]
        _print_row(jobs.JOBS[name].title, *(f"{cell:.0%}" for cell in cells))


def draw(by_job: dict[str, Results], file: Path) -> None:
    """Plots the speedups over the fastest peer, with their intervals."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    styles = {ONWARD: ("The same PyTorch module", "o", -0.14), ONWARD_FLAX: ("The model in Flax", "s", 0.14)}
    for tool, (label, marker, shift) in styles.items():
        ratios = {
            row + shift: speedup(results, tool, fastest_peer(results))
            for row, results in enumerate(by_job.values())
            if tool in results
        }
        means = [ratio.mean for ratio in ratios.values()]
        below = [ratio.mean - ratio.low for ratio in ratios.values()]
        above = [ratio.high - ratio.mean for ratio in ratios.values()]
        axes.errorbar(
            means, list(ratios), xerr=[below, above], fmt=marker, markersize=4, capsize=3, label=label
        )
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xlim(left=0)
    axes.set_yticks(range(len(by_job)), [jobs.JOBS[name].title for name in by_job])
    axes.invert_yaxis()
    axes.set_xlabel("Onward's speed over that of the fastest PyTorch loop, with 95% intervals")
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)


def _print_head(*titles: str) -> None:
    print()
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)

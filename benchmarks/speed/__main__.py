"""Onward against PyTorch on the same modules, and against a hand-written JAX loop: `make bench`."""

import argparse
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.speed import contest, jobs, tables
from benchmarks.speed.preparing import prepare

LOSS_TOLERANCE = 0.25  # The tools see other batches and draw other dropout masks.


def matrix_product_rate() -> float:
    matrix = jnp.ones((2048, 2048))
    product = jax.jit(jnp.matmul)
    seconds = []
    for _ in range(30):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


def check_losses(job: jobs.Job, results: dict[str, contest.Result]) -> None:
    """A tool that learnt nothing must not pass for a fast one."""
    ours = results[contest.ONWARD].loss
    theirs = results[contest.fastest_peer(results)].loss
    if not abs(ours - theirs) < LOSS_TOLERANCE * max(1, theirs):
        raise SystemExit(
            f"{job.title}: Onward ends with a loss of {ours:.3f}, and its peer with {theirs:.3f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data-dir", type=Path, help="As for the examples. Without it, the data is downloaded."
    )
    parser.add_argument("--jobs", nargs="+", choices=list(jobs.JOBS), default=list(jobs.JOBS))
    parser.add_argument("--seconds", type=float, default=900, help="The most time for each job's turns.")
    parser.add_argument("--no-compile", action="store_true", help="Leave torch.compile out. It needs g++.")
    parser.add_argument("--plot", type=Path, help="A PNG file for the plot.")
    parser.add_argument("--profile", action="store_true", help="Show where Onward's time goes instead.")
    options = parser.parse_args()
    peers = [
        peer for peer, style in contest.PEERS.items() if not (options.no_compile and style == "compiled")
    ]
    peak = matrix_product_rate()
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s, on {jax.devices()[0].device_kind}.")
    by_job = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for data in {jobs.JOBS[name].data for name in options.jobs}:
            prepare(data, options.data_dir, folder)
        if options.profile:
            tables.print_profiles({name: contest.profile(name, folder) for name in options.jobs}, peak)
            return
        for name in options.jobs:
            by_job[name] = contest.run_contest(name, folder, peers, options.seconds)
            tables.print_details(jobs.JOBS[name], by_job[name], peak, folder)
    tables.print_summary(by_job)
    if options.plot:
        tables.draw(by_job, options.plot)
    for name, results in by_job.items():
        check_losses(jobs.JOBS[name], results)


if __name__ == "__main__":
    main()

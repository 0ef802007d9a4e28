"""Starts every tool on one job, and has them train in turns until their ratios are known well enough."""

import contextlib
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.ratios import LEAST_ROUNDS, Ratio
from benchmarks.speed.jobs import JOBS
from benchmarks.speed.with_onward import write_config
from onward.cpu.allocator import HUGE_PAGES, SETTINGS

ONWARD = "Onward"
ONWARD_FLAX = "Onward, Flax model"
STEP = "`Trainer.step`"
BARE_JAX = "bare JAX loop"
LIGHTNING = "Lightning"
PEERS = {"bare PyTorch loop": "bare", LIGHTNING: "lightning", "`torch.compile`": "compiled"}

_START_ROUNDS = 3  # One start can take half as long again as the next.
_SECONDS_TO_SETTLE = 0.05  # A tool's threads spin for a moment after its turn.
# Every tool gets the allocator settings that `onward` makes in its own process.
_VARIABLES = {variable: str(value) for variable, (_, value) in SETTINGS.items()}
_VARIABLES |= {"GLIBC_TUNABLES": HUGE_PAGES, "TPU_SKIP_MDS_QUERY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass
class Result:
    """What one tool did."""

    turns: dict[int, float] = field(default_factory=dict)  # The seconds of each, by its round.
    starts: list[float] = field(default_factory=list)  # From starting the process to its first update.
    restarts: list[float] = field(default_factory=list)  # The same for a resumed run with a warm cache.
    mebibytes: float = 0.0
    loss: float = math.nan


class Tool:
    """A process that trains."""

    def __init__(self, arguments: list[str], cache: str) -> None:
        self._began = time.monotonic()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # The Hub's cache must stay where it is when Onward's moves.
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        variables = os.environ | _VARIABLES | {"XDG_CACHE_HOME": cache, "HF_HOME": hub}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", *arguments], env=variables, text=True, **pipes
        )

    def read(self, key: str) -> dict[str, float]:
        """Waits for the next report that has this key."""
        for line in self._process.stdout:
            if line.startswith("{") and key in json.loads(line):
                return json.loads(line)
        self._log.seek(0)
        raise SystemExit(f"{' '.join(self._process.args)} failed:\n{self._log.read()}")

    def seconds_to_first_update(self) -> float:
        return self.read("step")["clock"] - self._began

    def take_turn(self) -> dict[str, float]:
        time.sleep(_SECONDS_TO_SETTLE)
        print(file=self._process.stdin, flush=True)
        return self.read("seconds")

    def final_loss(self) -> float:
        self._process.stdin.close()
        return self.read("loss")["loss"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def wait(self) -> None:
        self._process.wait()


def speedup(results: dict[str, Result], tool: str, over: str) -> Ratio:
    """Compares two tools in the rounds that both took part in."""
    ours, theirs = results[tool].turns, results[over].turns
    rounds = sorted(ours.keys() & theirs.keys())
    return Ratio.of([theirs[each] for each in rounds], [ours[each] for each in rounds])


def fastest_peer(results: dict[str, Result]) -> str:
    """Only the peers that took part to the end count, since the others were slower."""
    peers = [name for name in PEERS if name in results]
    finalists = [name for name in peers if results[name].turns.keys() == results[ONWARD].turns.keys()]
    return min(finalists, key=lambda name: speedup(results, ONWARD, name).mean)


def run_contest(name: str, folder: Path, peers: Sequence[str], seconds: float) -> dict[str, Result]:
    """Measures one job.

    Args:
        name: The job.
        folder: Where its data is.
        peers: Those of `PEERS` that take part.
        seconds: After this long, the turns end even if the interval is still wide.
    """
    libraries = {ONWARD: "torch"}
    scripts = {peer: ("with_torch", PEERS[peer]) for peer in peers}
    if JOBS[name].has_flax_model:
        libraries[ONWARD_FLAX] = "flax"
        scripts |= {BARE_JAX: ("with_jax", "bare"), STEP: ("with_onward", "step")}
    results = {tool: Result() for tool in [*libraries, *scripts]}
    caches = _time_starts(name, libraries, folder, results)
    with contextlib.ExitStack() as stack:
        tools = {}
        # One starts after the other, and its first turn compiles whatever is left, and doesn't count.
        for tool, library in libraries.items():
            cache = caches[tool]
            config = write_config(name, library, folder, is_start=False)
            tools[tool] = Tool(["onward", "train", str(config), f"--out={cache}/long"], cache)
            stack.callback(tools[tool].close)
            tools[tool].read("seconds")
        for tool, (script, style) in scripts.items():
            tools[tool] = _start_script(script, name, folder, style)
            stack.callback(tools[tool].close)
            results[tool].starts.append(tools[tool].seconds_to_first_update())
            tools[tool].read("seconds")
        _take_turns(tools, results, seconds)
        for tool in tools:
            results[tool].loss = tools[tool].final_loss()
    return results


def profile(name: str, folder: Path) -> dict[str, float]:
    """Profiles a job in a process of its own, which has the same allocator settings as every tool."""
    with contextlib.closing(_start_script("profiling", name, folder)) as tool:
        return tool.read("product_flops")


def _start_script(script: str, name: str, folder: Path, style: str = "") -> Tool:
    return Tool([f"benchmarks.speed.{script}", name, str(folder), style], str(folder))


def _time_starts(
    name: str, libraries: dict[str, str], folder: Path, results: dict[str, Result]
) -> dict[str, str]:
    """Starts Onward and Lightning in turn. Returns the folder of a warm cache for each of Onward's tools."""
    caches = {}
    for _ in range(_START_ROUNDS):
        for tool, library in libraries.items():
            caches[tool] = _start_and_resume(name, library, folder, results[tool])
        with contextlib.closing(_start_script("with_torch", name, folder, PEERS[LIGHTNING])) as lightning:
            results[LIGHTNING].starts.append(lightning.seconds_to_first_update())
    return caches


def _start_and_resume(name: str, library: str, folder: Path, result: Result) -> str:
    """Trains for one step with an empty cache, and resumes for another. Returns the cache's folder."""
    cache = tempfile.mkdtemp(dir=folder)
    config = write_config(name, library, folder, is_start=True)
    for steps, times in enumerate([result.starts, result.restarts], start=1):
        command = ["onward", "train", str(config), f"duration={steps}", f"--out={cache}/short"]
        with contextlib.closing(Tool(command, cache)) as tool:
            times.append(tool.seconds_to_first_update())
            tool.wait()
    return cache


def _take_turns(tools: dict[str, Tool], results: dict[str, Result], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    rng = random.Random(0)
    playing = list(tools)
    for number in itertools.count():
        for tool in rng.sample(playing, len(playing)):
            report = tools[tool].take_turn()
            results[tool].turns[number] = report["seconds"]
            results[tool].mebibytes = report["mebibytes"]
        if number + 1 < LEAST_ROUNDS:
            continue
        playing = _still_needed(playing, results)
        if not playing or time.monotonic() > deadline:
            return


def _still_needed(playing: list[str], results: dict[str, Result]) -> list[str]:
    """The tools of the ratios that are still too uncertain. The rounds are shorter without the others."""
    needed = []
    if ONWARD in playing and not speedup(results, ONWARD, fastest_peer(results)).is_narrow:
        # Lightning only adds work to the bare loop. Another peer stays until it is clearly slower.
        rivals = [peer for peer in playing if peer in PEERS and peer != LIGHTNING]
        quickest = min(rivals, key=lambda peer: speedup(results, ONWARD, peer).mean)
        needed += [ONWARD, *(peer for peer in rivals if speedup(results, quickest, peer).low <= 1)]
    if BARE_JAX in playing and not speedup(results, ONWARD_FLAX, BARE_JAX).is_narrow:
        needed += [ONWARD_FLAX, BARE_JAX]
    return needed

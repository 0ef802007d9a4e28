"""Kills `onward train` at random moments, and compares the run that results with one left alone."""

import json
import signal
import subprocess
import time
from pathlib import Path

from tests.support import ONWARD, finish, logged, record_of, saved_steps, start, tensorboard_scalars

CONFIG = Path(__file__).parent / "project/config.yaml"
PHASES = CONFIG.with_name("phases.yaml")

# A kill comes a random while after a line of `--verbose` output: the line's start, and the longest wait.
AIMS = {
    "start-up": (None, 3.0),
    "compiling": ("compiling", 2.0),
    "anywhere": ("step", 1.0),
    "evaluating": ("evaluating", 0.06),
    "saving": ("saving", 0.1),
    "deleting": ("deleting", 0.002),
}


def train(out, *overrides, config=CONFIG):
    return start(*ONWARD, "train", config, *overrides, "--out", out, "--verbose", stdout=subprocess.DEVNULL)


def kill(process, aim, rng):
    """Returns the phase that the kill hit, or None if the run finished first."""
    cue, longest = AIMS[aim]
    # A process's first save also imports Orbax, and would take every kill that is aimed at one.
    lines, cues_left = [], rng.randint(2, 3) if cue == "saving" else 1
    with process:
        try:
            while cue and cues_left and (line := process.stderr.readline()):
                lines.append(line)
                cues_left -= line.startswith(cue)
            time.sleep(rng.uniform(0, longest))
        finally:
            process.kill()
        lines += process.stderr.readlines()
    assert process.returncode in (0, -signal.SIGKILL), "".join(lines)
    assert not any("damaged" in line or "missing" in line for line in lines), "".join(lines)
    return phase_after(lines) if process.returncode else None


def phase_after(lines):
    """What the process was doing, by the last things that it said. A save runs beside all the rest."""
    words = [line.split()[0] for line in lines if line.strip()]
    saves = [word for word in words if word in ("saving", "deleting", "saved")]
    if saves and saves[-1] != "saved":
        return saves[-1]
    phases = {"compiling": "compiling", "run": "training", "step": "training", "evaluating": "evaluating"}
    phases |= {"finished": "exiting"}
    return next((phases[word] for word in reversed(words) if word in phases), "start-up")


def outcome(run):
    """Everything about a finished run that a kill must not change."""
    manifests = {
        step: json.loads((run / f"checkpoints/{step}/manifest.json").read_text())["checkpoint"]
        for step in saved_steps(run)
    }
    progress = manifests[max(manifests)]["progress"]
    return {
        "state": (record_of(run)["state"], record_of(run)["reason"]),
        "weights": {step: manifest["fingerprint"] for step, manifest in manifests.items()},
        "progress": {name: progress.get(name) for name in ("best", "memory", "lr_scale", "findings")},
        "metrics.jsonl": logged(run),
        "examples": {path.name: path.read_bytes() for path in run.glob("examples/*")},
        "tensorboard": tensorboard_scalars(run),
        "litter": [path.name for path in run.rglob("*") if path.name.endswith((".partial", "-tmp"))],
    }


def run_to_the_end(out, *overrides, config=CONFIG):
    finish(train(out, *overrides, config=config))
    return outcome(out)

"""Trains one run undisturbed, kills and resumes its twin, and compares the two."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.runs.folder import RunFolder

KILL_VARIABLE = "ONWARD_DOCTOR_KILL_AT"

_JOB = "onward.tools.doctor.job"
_KILL_STEP = 25
_SECONDS_PER_START = 300
_LINES_OF_A_FAILURE = 20
_CONFIG = {
    "model": f"{_JOB}:Model",
    "loss": "onward.losses:Classification",
    "data": {"train": f"{_JOB}:data", "batch_size": 96},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "duration": 60,
    "callbacks": [{"use": f"{_JOB}:kill", "every": _KILL_STEP}],
    "checkpoint": {"every": 10},
    "log": {"tensorboard": False},
}


def kill_test(arguments: Sequence[str] = ()) -> dict[str, Any]:
    """Runs the test in processes of its own, which get the devices one after another.

    Args:
        arguments: Further overrides and flags for `onward train`.

    Returns:
        Whether the two runs ended with the `same_bits`. Beside that are the steps at which the twin was
        killed and resumed, or else the `error` that stopped the test.
    """
    with tempfile.TemporaryDirectory(prefix="onward-doctor-") as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        try:
            _train(folder, "undisturbed", arguments)
            _train(folder, "killed", arguments, kill=True)
            resumed_from = RunFolder(folder / "killed").status()["step"]
            _train(folder, "killed", arguments)
        except OnwardError as error:
            return {"same_bits": False, "error": str(error)}
        undisturbed, killed = (RunFolder(folder / name).status() for name in ("undisturbed", "killed"))
    same_bits = undisturbed["fingerprint"] == killed["fingerprint"]
    return {"same_bits": same_bits, "killed_at": _KILL_STEP, "resumed_from": resumed_from}


def _train(folder: Path, run: str, arguments: Sequence[str], kill: bool = False) -> None:
    command = [sys.executable, "-P", "-m", "onward", "train", "config.json", *arguments]
    command += [f"--out={run}", "--processes=1", "--quiet"]
    # Each start compiles for itself, as it would on a new machine.
    variables = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    if kill:
        variables[KILL_VARIABLE] = str(_KILL_STEP)
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_PER_START,
        )
    except subprocess.TimeoutExpired:
        raise OnwardError(f"A run of a few seconds didn't end within {_SECONDS_PER_START} seconds.") from None
    if done.returncode != (-signal.SIGKILL if kill else 0):
        last_lines = "\n".join(done.stderr.splitlines()[-_LINES_OF_A_FAILURE:])
        raise OnwardError(f"`onward train` ended with code {done.returncode}:\n{last_lines}")

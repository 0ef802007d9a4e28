"""A small search, and what must be the same however it is run."""

import json
from pathlib import Path

from tests.support import fingerprint_of, logged

# While a file called `hold` exists, the trial whose folder it names waits at step 10.
MODEL = """
import pathlib, time
import numpy as np

def model():
    return {"w": np.zeros(4)}

def loss(model, batch):
    return (batch["x"] @ model["w"] - batch["y"]) ** 2

def hold(run):
    order = pathlib.Path("hold")
    while run.step == 10 and order.exists() and order.read_text() == run.folder.name:
        pathlib.Path("held").touch()
        time.sleep(0.01)
"""

CONFIG = """
extends: config.yaml
model: line.py:model
loss: line.py:loss
optimizer: {name: sgd}
duration: 40
eval: {every: 5}
checkpoint: {every: 5, keep: 1}
callbacks: [{use: line.py:hold, every: 10}]
"""

SEARCH = ["optimizer.lr=1e-3..0.3:log", "--trials", 6, "--wave-size", 3, "--json", "-q"]


def runs_of(output):
    """Each run in a sweep's JSON, best first."""
    return [run for row in json.loads(output)["ranking"] for run in row["trials"]]


def essence(output):
    """A sweep's ranking, with each run's weights and metrics in place of its folder."""
    return [
        (Path(run["run"]).name, run["state"], run["score"], fingerprint_of(run["run"]), logged(run["run"]))
        for run in runs_of(output)
    ]

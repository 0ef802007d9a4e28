"""Profiles a few steps of a real run, whose folder is then thrown away."""

import json
import shutil
import tempfile
from pathlib import Path

from onward.config.compile_cache import keep_own_names
from onward.config.experiment import build
from onward.config.jobs import Job
from onward.errors import OnwardError, UsageError
from onward.logs.profiles import SUMMARY_NAME, Profile, newest_trace
from onward.runs.folder import RunFolder
from onward.train.callbacks import Callback
from onward.utils.files import writing

_WARM_UP = 5  # The first updates are slow: memory is touched for the first time, and workers start.


def profile(job: Job, steps: int, out: Path) -> Profile:
    config = job.config
    if (out / "run.json").exists():
        raise UsageError(
            f"--out {out} is a run folder. Choose another folder. To profile that run, resume it with a "
            "setting such as log.profile=100-120."
        )
    with build(job) as experiment:
        preview = experiment.preview()
        keep_own_names()
        plan = preview.plan
        last = min(_WARM_UP + steps, plan.total_steps)
        # The duration stays, since the schedule follows it. A callback ends the run.
        arguments = experiment.fit_arguments()
        arguments.update(early_stopping=None, time_limit=None)
        arguments["log"] |= {"profile": f"{max(1, last - steps + 1)}-{last}", "mlflow": None, "wandb": None}
        arguments["checkpoint"] = {"every": str(config.checkpoint.every), "keep": 1}
        with writing(out / SUMMARY_NAME):
            scratch = tempfile.TemporaryDirectory(prefix=".run-", dir=out)
        with scratch as folder:
            stop = Callback(lambda run: run.stop(), every=last)
            preview.trainer.fit(plan.data.source, callbacks=[stop], out=folder, verbose=0, **arguments)
            return _kept(RunFolder(folder).tensorboard, out)


def _kept(traces: Path, out: Path) -> Profile:
    if not list(traces.rglob(SUMMARY_NAME)):
        raise OnwardError("No profile was made. The warning above says why.")
    made = newest_trace(traces)
    trace = out / made.relative_to(traces)
    found = Profile(**json.loads(made.with_name(SUMMARY_NAME).read_text()) | {"trace": str(trace)})
    with writing(trace):
        shutil.copytree(made.parent, trace.parent, dirs_exist_ok=True)
        found.write()
    return found

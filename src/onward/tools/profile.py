"""Profiles a few steps of a real run, whose folder is then thrown away."""

import json
import shutil
import tempfile
from pathlib import Path

from onward.config.compile_cache import keep_own_names
from onward.config.experiment import previewing
from onward.config.jobs import Job
from onward.data.settings import Loading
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
            f"--out {out} is a run. Choose another folder, or give that run log.profile=100-120."
        )
    with previewing(job) as preview:
        keep_own_names()
        plan = preview.plan
        last = min(_WARM_UP + steps, plan.total_steps)
        own = {"profile": f"{max(1, last - steps + 1)}-{last}", "mlflow": None, "wandb": None}
        with writing(out / SUMMARY_NAME):
            scratch = tempfile.TemporaryDirectory(prefix=".run-", dir=out)
        with scratch as folder:
            preview.trainer.fit(
                plan.train,
                duration=str(config.duration),  # The schedule follows it.
                transform=plan.transform and plan.transform.function,
                callbacks=[Callback(lambda run: run.stop(), every=last)],
                out=folder,
                log=config.log.model_dump() | own,
                checkpoint={"every": str(config.checkpoint.every), "keep": 1},
                nonfinite=config.nonfinite,
                nonfinite_limit=config.nonfinite_limit,
                updates_per_dispatch=config.updates_per_dispatch,
                verbose=0,
                **config.data.model_dump(include=set(Loading.model_fields)),
            )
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

"""Trains a config as a trial that may be pruned."""

from onward.config.experiment import Experiment
from onward.config.jobs import Job
from onward.logs.jsonl import read_rows
from onward.runs.folder import RunFolder
from onward.tools.search.pruning import MedianRule, steps_between_checks
from onward.train.callbacks import Callback, RunView


class PrunableExperiment(Experiment):
    """Has one callback more than its config, which is stored as the user wrote it."""

    def __init__(self, job: Job, rule: MedianRule) -> None:
        super().__init__(job)
        self._rule = rule

    def callbacks(self) -> list[Callback]:
        total_steps = self.plan.total_steps

        def pruning(run: RunView) -> None:
            assert run.folder is not None
            metrics = RunFolder(run.folder).metrics
            if not metrics.exists():  # In a group, only the leader has the logs, and it decides for all.
                return
            reason = self._rule.verdict(read_rows(metrics), run.step, total_steps)
            if reason:
                run.stop(reason)

        return [*super().callbacks(), Callback(pruning, every=steps_between_checks(total_steps))]

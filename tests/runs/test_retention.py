import contextlib
import signal
import time

import pytest

import onward
from onward.checkpoint.draft import Draft
from onward.runs.folder import RunFolder
from tests.support import blobs, line_trainer, record_of, same_bits, saved_steps

NAN, INF = float("nan"), float("inf")


def fit(out, scores, stop_at=None, duration=None, **options):
    """Logs `scores[n - 1]` as "loss" at step n."""

    def score(run):
        if run.step == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return {"loss": scores[run.step - 1]}

    trainer, callbacks = line_trainer(), [onward.Callback(score, every=1)]
    with contextlib.suppress(SystemExit):
        trainer.fit(
            blobs(), batch_size=8, duration=duration or len(scores), out=out, callbacks=callbacks, **options
        )
    return trainer


def test_the_newest_the_best_and_one_per_period_are_kept(tmp_path, capsys):
    scores = [NAN, 5, 1, 4, -INF, 3, NAN, 1, 2, 2, 2, 2, 2]
    fit(tmp_path, scores, checkpoint={"every": 2, "keep": 2, "keep_every": "1 epoch", "best": "loss"})
    assert saved_steps(tmp_path) == [3, 5, 10, 12, 13]
    assert "lowest loss" in capsys.readouterr().err
    best = onward.load_weights(tmp_path, "best")
    assert same_bits(best, fit(None, scores, duration=3).model)


def test_a_stated_direction_wins_and_the_best_score_survives_a_restart(tmp_path):
    scores, checkpoint = [1, 9, 2, 3, 8, 4], {"keep": 1, "best": {"metric": "loss", "mode": "max"}}
    fit(tmp_path, scores, stop_at=4, checkpoint=checkpoint)
    fit(tmp_path, scores, checkpoint=checkpoint)
    status = RunFolder(tmp_path).status()
    assert (status["checkpoints"], status["best"], status["best_value"]) == ([2, 6], 2, 9)


def test_a_best_whose_save_failed_is_saved_on_resume_and_costs_no_older_one(tmp_path, monkeypatch):
    def fail_at_step_four(draft, written, *arguments, commit=Draft.commit):
        if written.step == 4:
            raise onward.CheckpointError("The disk hiccuped.")
        commit(draft, written, *arguments)

    scores, checkpoint = [2, 5, 5, 1, 5, 5, 5], {"every": 3, "keep": 1, "best": "loss"}
    with monkeypatch.context() as patch, pytest.raises(onward.CheckpointError, match="hiccuped"):
        patch.setattr(Draft, "commit", fail_at_step_four)
        fit(tmp_path, scores, checkpoint=checkpoint)
    assert (RunFolder(tmp_path).status()["best"], record_of(tmp_path)["state"]) == (1, "failed")
    fit(tmp_path, scores, checkpoint=checkpoint)
    assert saved_steps(tmp_path) == [4, 7]


def test_nan_is_never_best(tmp_path):
    fit(tmp_path, [NAN, NAN], checkpoint={"best": "loss"})
    with pytest.raises(onward.UsageError, match="no intact best checkpoint"):
        onward.load_weights(tmp_path, "best")


def test_a_period_in_seconds_saves_between_log_rows(tmp_path):
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return {name: rows[index] for name, rows in blobs().items()}

    options = {"log": {"every": 100}, "checkpoint": {"every": "0.01 seconds", "keep": 9}, "verbose": 0}
    line_trainer().fit(Slow(range(8)), batch_size=1, duration=4, out=tmp_path, **options)
    assert saved_steps(tmp_path)[-3:] == [2, 3, 4]  # The first batch is read before the clock starts.


SCORES = [9, 8, 8.5, 7, 6.95, NAN, 6.91, 1, 1, 1, 1, 1]
EARLY = {"metric": "loss", "patience": 3, "min_gain": 0.1}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("stops", [[], [3, 5, 6], [7]])
def test_early_stopping_ends_at_the_same_step_and_stays_finished(tmp_path, stops):
    for stop in stops:
        fit(tmp_path, SCORES, stop_at=stop, early_stopping=EARLY)
        assert record_of(tmp_path)["state"] == "interrupted"
    for duration in (12, 14):
        assert fit(tmp_path, SCORES, duration=duration, early_stopping=EARLY).steps_done == 7
        status = RunFolder(tmp_path).status()
        assert (status["state"], status["reason"]) == ("finished", "loss has not improved since step 4")
    assert status["best"] == 7


def test_an_accepted_change_reopens_a_run_that_stopped_early(tmp_path):
    fit(tmp_path, SCORES, early_stopping=EARLY)
    assert fit(tmp_path, SCORES, early_stopping=EARLY, accept_changes=True).steps_done == 7
    assert fit(tmp_path, SCORES, early_stopping=EARLY | {"patience": 9}, accept_changes=True).steps_done == 12


def test_a_run_that_a_callback_stopped_says_how_to_train_on(tmp_path, capsys):
    def fit_with(callbacks, **options):
        trainer = line_trainer()
        trainer.fit(blobs(), batch_size=8, out=tmp_path, callbacks=callbacks, **options)
        return trainer.steps_done

    assert fit_with([lambda run: run.stop()], duration=10) == fit_with([], duration=10) == 5
    assert "use accept_changes in the same call that increases the duration" in capsys.readouterr().err
    assert fit_with([], duration=11, accept_changes=True) == 11


def test_ending_off_the_period_uses_no_patience(tmp_path):
    def fit_until(duration):
        trainer, flat = line_trainer(), onward.Callback(lambda run: {"loss": 1}, every=4)
        early = {"metric": "loss", "patience": 2}
        trainer.fit(
            blobs(), batch_size=8, duration=duration, out=tmp_path, callbacks=[flat], early_stopping=early
        )
        return trainer.steps_done

    assert [fit_until(duration) for duration in (5, 9, 99)] == [5, 9, 12]


def test_watching_a_metric_that_no_callback_returns_gets_a_warning(tmp_path, capsys):
    fit(tmp_path, [1, 2], checkpoint={"best": "los/loss"}, verbose=0)
    assert "monitors 'los/loss', but no such metric has been logged" in capsys.readouterr().err

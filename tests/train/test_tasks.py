"""A task of one's own keeps its memory and its controls over a resume."""

import json
import threading

import jax
import numpy as np
import optax
import pytest

import onward
from onward.checkpoint.progress import Progress
from onward.checkpoint.retention import Score
from onward.logs.details import Detail
from onward.train import plan
from onward.train.tasks import Task, make_tasks
from tests.support import ROOT, blobs, line_trainer, logged, record_of, regress, same_bits

LR = 0.1


class Halving(Task):
    """Halves the learning rate at each call, and triples the gradient from its second on."""

    def __call__(self, context):
        calls = context.memory["calls"] = context.memory.get("calls", 0) + 1
        context.set(lr_scale=0.5**calls, loss_weight=3.0 if calls > 1 else 1.0)
        if calls == 5:
            context.stop("enough")
        return {"calls": calls, "weight": context.core.state.params["w"]}


@pytest.fixture
def add_task(monkeypatch):
    def add(task):
        monkeypatch.setattr(plan, "make_tasks", lambda *arguments: [task, *make_tasks(*arguments)])

    return add


def fit(out, duration=20, **options):
    trainer = onward.Trainer({"w": 1.0}, lambda model, x: model["w"] ** 2, onward.optimizer("sgd", LR))
    trainer.fit(np.ones(4), batch_size=2, duration=duration, out=out, log={"every": 2}, verbose=0, **options)
    return trainer


def test_a_task_steers_the_run_as_a_hand_written_loop_would(add_task, tmp_path):
    add_task(Halving("halving", every=3))
    trainer = fit(tmp_path)
    weight, rates = 1.0, {}
    for step in range(15):
        calls = step // 3
        rates[step + 1] = LR * 0.5**calls
        weight -= rates[step + 1] * 2 * weight * (3 if calls > 1 else 1)
    rows = logged(tmp_path)
    assert trainer.steps_done == 15 and float(trainer.model["w"]) == pytest.approx(weight, rel=1e-5)
    assert [row["calls"] for row in rows if "calls" in row] == [1, 2, 3, 4, 5]
    steps = [*range(2, 15, 2), 15]
    assert [row["lr"] for row in rows if "lr" in row] == pytest.approx([rates[step] for step in steps])


@pytest.mark.parametrize("failing_step", [4, 6, 7])  # At 6 the task has run, and must not count twice.
def test_a_resumed_task_goes_on_with_the_same_bits(failing_step, add_task, tmp_path):
    add_task(Halving("halving", every=3))
    failures = []

    def fail_once(run):
        if run.step in failures:
            raise OSError(failures.pop())

    callbacks = [onward.Callback(fail_once, every=1)]
    expected = fit(tmp_path / "alone", callbacks=callbacks)
    failures.append(failing_step)
    with pytest.raises(OSError):
        fit(tmp_path / "resumed", callbacks=callbacks)
    assert same_bits(fit(tmp_path / "resumed", callbacks=callbacks).model, expected.model)
    assert logged(tmp_path / "resumed") == logged(tmp_path / "alone")


def test_memory_is_the_same_whether_or_not_it_was_saved_in_between(add_task):
    seen = []

    class Remembering(Task):
        def __call__(self, context):
            seen.append(dict(context.memory))
            context.memory["pair"] = (1, {2: 3})
            return {}

    add_task(Remembering("remembering", every=1))
    fit(None, duration=2)
    assert seen == [{}, {"pair": [1, {"2": 3}]}]


def test_a_task_that_is_gone_leaves_no_memory(add_task, monkeypatch, tmp_path):
    add_task(Halving("halving", every=3))
    fit(tmp_path, duration=3)
    monkeypatch.undo()
    fit(tmp_path, duration=4)
    manifests = [json.loads((tmp_path / f"checkpoints/{step}/manifest.json").read_text()) for step in (3, 4)]
    memories = [manifest["checkpoint"]["progress"].get("memory") for manifest in manifests]
    assert memories == [{"halving": {"calls": 1}}, {}]


def test_a_hidden_learning_rate_is_not_scaled_in_silence(add_task):
    add_task(Halving("halving", every=1))
    with pytest.raises(onward.UsageError, match="lr_scale: a prebuilt"):
        line_trainer(optimizer=optax.sgd(0.1)).fit(blobs(), batch_size=8, duration=2, verbose=0)


def test_progress_comes_back_from_json_as_it_was():
    progress = Progress(
        step=7,
        tasks_done=False,
        padding=[1, 2],
        details={"said": Detail("text", "hello")},
        memory={"early_stopping": {"plateau": None, "stale": 2}, "other": {"calls": 1}},
        lr_scale=0.25,
        best=Score("val/loss", "min", 0.5, 5),
    )
    assert Progress.from_json(json.loads(json.dumps(progress.to_json()))) == progress


def test_progress_is_written_as_the_released_format_has_it():
    for manifest in ROOT.glob("tests/fixtures/format-[23]-*/run/checkpoints/7/manifest.json"):
        saved = json.loads(manifest.read_text())["checkpoint"]["progress"]
        new_in_format_3 = {"bases": {}, "loss_weight": 1.0, "lr_scale": 1.0, "memory": {}}
        assert Progress.from_json(saved).to_json() == new_in_format_3 | saved
    assert saved["step"] == 7


def test_a_watcher_sees_each_value_on_its_period_once_whatever_the_clock_does(add_task, tmp_path):
    seen = []

    class Watcher(Task):
        def __call__(self, context):
            seen.append((context.progress.step, "val/loss" in context.new_metrics))
            return {}

    add_task(Watcher("watcher", every=None))
    val = onward.EvalSet(np.ones(2), every=3)
    fit(tmp_path, duration=7, eval={"val": val}, checkpoint={"every": "0.000001 seconds"})
    assert seen == [(2, False), (3, True), (4, False), (6, False), (6, True)]


def test_of_two_reasons_to_stop_at_one_step_the_earlier_one_is_recorded(tmp_path):
    early_stopping = {"metric": "val/loss", "patience": 1, "min_gain": 100.0}
    callback = onward.Callback(lambda run: run.stop("the callback's"), every=4)
    fit(tmp_path, eval={"val": np.ones(2)}, early_stopping=early_stopping, callbacks=[callback])
    assert record_of(tmp_path)["reason"] == "val/loss has not improved since step 2"


def test_evaluation_is_tried_out_while_the_update_compiles_for_the_only_time(monkeypatch, compilations):
    is_evaluating, compile_now = threading.Event(), jax.stages.Lowered.compile

    def loss(model, batch, training):
        if not training:
            is_evaluating.set()
        return regress(model, batch)

    def compile_later(lowered):
        assert is_evaluating.wait(60)
        return compile_now(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_later)
    with jax.default_matmul_precision("highest"):  # The compiling thread doesn't share this setting.
        line_trainer(loss).fit(blobs(), eval={"val": blobs()}, batch_size=8, duration=5, verbose=0)
    assert compilations.count("jit(_update)") == 1

"""`plateau`, and callbacks that remember things and steer the run."""

import numpy as np
import optax
import pytest

import onward
from tests.support import blobs, line_trainer, logged, same_bits

LR = 0.1


def fit(out=None, duration=20, optimizer=None, **options):
    optimizer = optimizer or onward.optimizer("sgd", LR)
    trainer = onward.Trainer({"w": 1.0}, lambda model, x: model["w"] ** 2, optimizer)
    options = {"log": {"every": 1}, "verbose": 0} | options
    history = trainer.fit(np.ones(4), batch_size=2, duration=duration, out=out, **options)
    return trainer, history


def scripted(values):
    def script(run):
        return {"val/score": values[run.step - 1]}

    return onward.Callback(script, every=1)


def rates_of(history):
    return [row["lr"] for row in history]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(12))
def test_plateau_gives_the_learning_rates_of_pytorch(seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=60).round(1) - np.linspace(0, 1, 60)).tolist()
    values[rng.integers(60)] = float("nan")
    mode = str(rng.choice(["min", "max"]))
    shared = {
        "mode": mode,
        "factor": float(rng.choice([0.1, 0.5])),
        "patience": int(rng.integers(4)),
        "cooldown": int(rng.integers(3)),
        "min_lr": float(rng.choice([0, 3e-3])),
    }
    min_gain = float(rng.choice([0, 0.25]))
    sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=LR)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        sgd, threshold=min_gain, threshold_mode="abs", eps=0, **shared
    )
    expected = []
    for value in values[:30]:
        expected.append(sgd.param_groups[0]["lr"])
        scheduler.step(value)

    plateau = {"metric": "val/score", "min_gain": min_gain, **shared}
    trainer, history = fit(duration=30, callbacks=[scripted(values)], plateau=plateau)
    assert expected[-1] < LR
    assert rates_of(history) == pytest.approx(expected, rel=1e-5, abs=0)
    assert float(trainer.model["w"]) == pytest.approx(np.prod(1 - 2 * np.array(expected)), rel=1e-4)


def test_plateau_multiplies_the_schedule_and_says_so(capsys):
    optimizer = onward.optimizer("sgd", LR, schedule={"name": "linear"})
    plateau = {"metric": "val/score", "mode": "min", "factor": 0.5, "patience": 1}
    _, history = fit(
        duration=8, optimizer=optimizer, callbacks=[scripted([1] * 8)], plateau=plateau, verbose=1
    )
    scales = [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]
    assert rates_of(history) == pytest.approx([LR * (1 - step / 8) * scales[step] for step in range(8)])
    said = "val/score has not improved since step 1, so the learning rate is reduced to 0.03125 after step 3."
    assert said in "".join(capsys.readouterr())


def steer(run):
    run.memory["calls"] = run.memory.get("calls", 0) + 1
    run.memory.setdefault("weights", []).append(run.model["w"])
    run.set(lr_scale=np.float32(run.lr_scale * 0.9), loss_weight=run.loss_weight + 0.5)
    return {"calls": run.memory["calls"], "mean_weight": np.mean(run.memory["weights"])}


def test_a_callback_steers_as_a_hand_written_loop_would():
    trainer, history = fit(duration=9, callbacks=[onward.Callback(steer, every=2)])
    weight = 1.0
    for step in range(9):
        calls = step // 2
        assert history[step]["lr"] == pytest.approx(LR * 0.9**calls)
        weight -= LR * 0.9**calls * 2 * weight * (1 + 0.5 * calls)
    assert float(trainer.model["w"]) == pytest.approx(weight, rel=1e-5)
    assert history[-1]["calls"] == 5


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("failing_step", [6, 7, 3, 4, 9, 12])
def test_a_steered_run_resumes_with_the_same_bits(failing_step, tmp_path):
    failures = []

    def fail_once(run):
        if run.step in failures:
            raise OSError(failures.pop())

    callbacks = [scripted([1] * 14), onward.Callback(steer, every=3), onward.Callback(fail_once, every=1)]
    plateau = {"metric": "val/score", "mode": "min", "factor": 0.5, "patience": 2, "cooldown": 2}
    options = {"duration": 14, "callbacks": callbacks, "plateau": plateau}
    expected, _ = fit(tmp_path / "alone", **options)
    failures.append(failing_step)
    with pytest.raises(OSError):
        fit(tmp_path / "resumed", **options)
    resumed, _ = fit(tmp_path / "resumed", **options)
    assert same_bits(resumed.model, expected.model)
    assert logged(tmp_path / "resumed") == logged(tmp_path / "alone")


def counter(name):
    def count(run):
        run.memory["calls"] = run.memory.get("calls", 0) + 1
        return {name: run.memory["calls"]}

    return count


def test_each_callback_keeps_its_own_memory_when_another_is_added_or_removed(tmp_path, capsys):
    def newcomer(run):
        return {"found": len(run.memory)}

    twins = [onward.Callback(counter("often"), every=1), onward.Callback(counter("seldom"), every=2)]
    fit(tmp_path, duration=4, callbacks=twins)
    _, history = fit(tmp_path, duration=6, callbacks=[newcomer, *twins])
    assert (history[-1]["found"], history[-1]["often"], history[-1]["seldom"]) == (0, 6, 3)
    fit(tmp_path, duration=7, callbacks=[newcomer])
    assert "no longer has the callback count, so its run.memory is dropped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, "put {1, 2} in run.memory, which a checkpoint can't hold"),
        ([{3: "three"}], "put the key 3 in run.memory"),
        (np.ones(2, complex), "which a checkpoint can't hold"),
        (np.ones(2_000_000), "more than 1,000,000 values"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused(value, message):
    with pytest.raises(onward.UsageError) as error:
        fit(duration=2, callbacks=[lambda run: run.memory.update(kept=value)])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plateau": "val/loss"}, "plateau: the run logs no metric named 'val/loss'"),
        ({"plateau": {"metric": "train/loss", "factor": 2}}, "plateau.factor: expected less than 1"),
        ({"plateau": "train/loss", "optimizer": optax.sgd(LR)}, "plateau: a prebuilt Optax optimizer hides"),
        ({"callbacks": [lambda run: run.set(lr_scale=-1)]}, "lr_scale: expected a number, 0 or more"),
    ],
)
def test_mistakes_in_steering(options, message):
    with pytest.raises(onward.UsageError, match=message):
        fit(duration=2, **options)


@pytest.mark.parametrize(
    "changed", [onward.EvalSet(blobs(8, seed=1), every=1), onward.EvalSet(blobs(8, seed=2), every=2)]
)
def test_a_resume_refuses_to_change_what_a_plateau_watches(changed, tmp_path):
    def train(val):
        options = {"eval": {"val": val}, "plateau": "val/loss", "out": tmp_path, "verbose": 0}
        line_trainer().fit(blobs(), batch_size=8, duration=2, **options)

    train(onward.EvalSet(blobs(8, seed=1), every=2))
    with pytest.raises(onward.UsageError, match="would affect its weights"):
        train(changed)

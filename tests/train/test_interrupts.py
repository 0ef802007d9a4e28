import signal
import threading
import time

import numpy as np
import pytest

import onward
from tests.support import (
    Examples,
    blobs,
    line_trainer,
    logged,
    record_of,
    same_bits,
    saved_steps,
    steps_with,
    without_perf,
)

QUIET = {"batch_size": 8, "verbose": 0}


def test_ctrl_c_leaves_the_trainer_usable_and_puts_the_handlers_back():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    trainer, straight = line_trainer(), line_trainer()
    data = Examples(blobs(), lambda reads: reads == 27 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, duration=10, **QUIET)
    assert trainer.steps_done == 3
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    trainer.fit(data, duration=10, **QUIET), straight.fit(blobs(), duration=10, **QUIET)
    assert same_bits(trainer.model, straight.model)


def test_an_interrupt_at_any_moment_of_your_own_loop_never_loses_the_state():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    trainer, batch, rng = line_trainer(), blobs(8), np.random.default_rng(0)
    trainer.step(batch), trainer.step(batch)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in rng.uniform(1e-5, 1e-3, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(10**6):
                    trainer.step(batch)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    straight = line_trainer()
    for _ in range(trainer.steps_done):
        straight.step(batch)
    assert same_bits(trainer.model, straight.model)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("during", ["evaluation", "callback"])
@pytest.mark.parametrize("step", [5, 10])
@pytest.mark.parametrize("error", [SystemExit, ZeroDivisionError])
def test_work_that_was_cut_short_runs_again(during, step, error, tmp_path, capsys):
    def fit(out, cut):
        trainer = line_trainer()

        def strike(place):
            if cut and (place, trainer.steps_done) == (during, step):
                signal.raise_signal(signal.SIGTERM) if error is SystemExit else 1 / 0
                pytest.fail("The work went on after the signal.")
            return {"called": 1}

        val = Examples(blobs(8), lambda reads: strike("evaluation"))
        options = {"eval": {"val": val}, "callbacks": [lambda run: strike("callback")], "log": {"every": 5}}
        trainer.fit(blobs(), duration=10, out=out, **options, **QUIET)

    with pytest.raises(error) as caught:
        fit(tmp_path / "cut", cut=True)
    assert saved_steps(tmp_path / "cut") == [step]
    assert record_of(tmp_path / "cut")["state"] == ("interrupted" if error is SystemExit else "failed")
    if error is SystemExit:
        assert caught.value.code == 143
        assert "To resume, call fit with the same arguments" in capsys.readouterr().err
    fit(tmp_path / "cut", cut=False), fit(tmp_path / "straight", cut=False)
    assert logged(tmp_path / "cut") == logged(tmp_path / "straight")
    assert steps_with(logged(tmp_path / "cut"), "called") == [5, 10]


def test_even_the_shortest_time_limit_lets_each_start_gain_something(tmp_path):
    options = {"duration": 3, "eval": {"val": onward.EvalSet(blobs(16), every=2)}, **QUIET}
    steps = []
    for _ in range(3):
        with pytest.raises(SystemExit) as caught:
            line_trainer().fit(blobs(), out=tmp_path / "limited", time_limit="0.001 seconds", **options)
        steps.append((caught.value.code, saved_steps(tmp_path / "limited")[-1]))
    assert steps == [(75, 1), (75, 2), (75, 3)]
    line_trainer().fit(blobs(), out=tmp_path / "limited", time_limit="0.001 seconds", **options)
    line_trainer().fit(blobs(), out=tmp_path / "straight", **options)
    assert logged(tmp_path / "limited") == logged(tmp_path / "straight")


def test_the_time_limit_cuts_a_callback_short(tmp_path):
    def endless(run):
        time.sleep(60)
        pytest.fail("The callback went on past the time limit.")

    trainer = line_trainer()
    trainer.fit(blobs(), duration=1, **QUIET)  # Compiles, so that the limit falls in the callback.
    with pytest.raises(SystemExit) as caught:
        trainer.fit(blobs(), duration=5, callbacks=[endless], time_limit="1 second", out=tmp_path, **QUIET)
    assert caught.value.code == 75 and record_of(tmp_path)["state"] == "interrupted"


def test_without_a_folder_the_same_call_still_goes_on_where_it_was_cut():
    def score(run):
        if cuts and run.step == cuts[0]:
            del cuts[0]
            signal.raise_signal(signal.SIGINT)
        return {"score": run.step}

    cuts, trainer = [5, 10], line_trainer()
    options = {"duration": 10, "callbacks": [score], "log": {"every": 3}, **QUIET}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(blobs(), **options)
    assert without_perf(trainer.fit(blobs(), **options)) == without_perf(
        line_trainer().fit(blobs(), **options)
    )


def test_fit_works_outside_the_main_thread(tmp_path):
    trainer = line_trainer()
    thread = threading.Thread(target=lambda: trainer.fit(blobs(), duration=3, out=tmp_path, **QUIET))
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [3]


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    from onward.checkpoint import snapshots

    released, write = threading.Event(), snapshots.start_writing

    def held_up(*arguments):
        assert released.wait(60)
        return write(*arguments)

    monkeypatch.setattr(snapshots, "start_writing", held_up)
    release = onward.Callback(lambda run: (time.sleep(0.05), released.set())[1], every=9)
    line_trainer().fit(
        blobs(), duration=10, checkpoint={"every": 5}, callbacks=[release], out=tmp_path, **QUIET
    )
    halfway = line_trainer()
    halfway.fit(blobs(), duration=5, **QUIET)
    assert same_bits(onward.load_weights(tmp_path, 5), halfway.model)

"""`cpu_rewrites: false` leaves JAX's own program."""

import re

import numpy as np
import optax
import pytest
from flax import nnx

import onward
from onward.config import runtime
from onward.engine.compiled import compiler_options
from tests.support import assert_close, logged, lowered_update, record_of

BATCH = np.random.default_rng(0).normal(size=(8, 5, 5, 2)).astype(np.float32)


def trainer_for(**options):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return onward.Trainer(model, lambda m, b: m(b) ** 2, optax.sgd(0.1), **options)


def test_it_turns_off_every_change_to_the_program_and_keeps_the_result():
    tuned, plain = trainer_for(), trainer_for(cpu_rewrites=False)
    programs = [lowered_update(trainer, BATCH).as_text() for trainer in (tuned, plain)]
    assert [len(set(re.findall(r"dim_numbers = (.*?)x", text))) for text in programs] == [1, 2]
    assert ["stablehlo.case" in text for text in programs] == [True, False]
    assert ["optimization_barrier" in text for text in programs] == [True, False]
    assert compiler_options(trainer_for(cpu_rewrites=False, recompute="layers/0")._core.train_step) == {}
    for trainer in (tuned, plain):
        trainer.step(BATCH)
    assert_close(tuned.model, plain.model)


def test_a_run_goes_on_without_them_and_says_so(project, onward_cli, monkeypatch):
    tunings = []
    monkeypatch.setattr(runtime, "keep_freed_memory", lambda: tunings.append("allocator"))
    onward_cli("train", project, "--out", "straight")
    onward_cli("train", project, "duration=2 epochs", "--out", "run")
    assert tunings
    tunings.clear()
    assert (
        "cpu_rewrites: not set -> False"
        in onward_cli("train", project, "cpu_rewrites=false", "--out", "run").err
    )
    assert [start["updates_per_dispatch"] for start in record_of("run")["starts"]] == [64, 1] and not tunings
    assert logged("run")[-1] == pytest.approx(logged("straight")[-1], rel=1e-3)

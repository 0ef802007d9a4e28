import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import onward
from tests.support import blobs, contents, finish, line_trainer, logged, start

FRESH_PROCESS = """
import sys
sys.modules.update(dict.fromkeys(["onward", "flax", "optax", "model"]))
import jax, numpy as np
from safetensors.numpy import load_file, save_file

step = jax.export.deserialize(bytearray(open("step/step.jaxexport", "rb").read()))
inputs = [load_file(f"step/{name}.safetensors") for name in ("state", "batch", "constants")]
state, report = step.call(*inputs)
save_file(jax.device_get(state | report), "updated.safetensors")
predict = jax.export.deserialize(bytearray(open("predict.bin", "rb").read()))
x = np.load("inputs.npy")
np.save("outputs.npy", np.concatenate([predict.call({"x": x[:1]}), predict.call({"x": x[1:]})]))
"""

OTHER = """
import jax, numpy as np

def model():
    return {"w": np.arange(4.0)}

def strokes():
    return [(np.ones((2 if i % 4 else 6, 4)), 1.0) for i in range(32)]

def teacher():
    return {"scale": np.float32(3), "key": jax.random.key(0)}

def predict(model, batch, context):
    return {"sums": (batch.x @ model["w"] * batch.x_mask).sum(1) * context["scale"]}

def loss(model, batch, context):
    return (predict(model, batch, context)["sums"] - batch.y) ** 2

def counted(model, batch):
    return model(batch["x"]) * len(batch["x"])
"""


def load(file):
    return jax.export.deserialize(bytearray(Path(file).read_bytes()))


@pytest.mark.slow
def test_a_fresh_process_with_jax_alone_makes_the_same_update_and_the_same_predictions(project, onward_cli):
    onward_cli("train", project, "duration=1", "ema=0.5", "updates_per_dispatch=1", "--out", "run")
    onward_cli("export", project, "ema=0.5", "--what", "train-step", "--out", "step")
    np.save("inputs.npy", blobs(6, 5)["x"])
    onward_cli("predict", "run", "inputs.npy", "eval.ema=true", "--out", "expected.npy")
    shutil.rmtree(project)
    said = onward_cli("export", "run", "eval.ema=true", "--what", "predict", "--out", "predict.bin").err
    assert "{x: float32[batch,4]}, and runs on cpu, cuda, tpu" in said
    finish(start(sys.executable, "-c", FRESH_PROCESS))

    updated = load_file("updated.safetensors")
    for name, weight in onward.load_weights("run").items():
        assert updated[f"model/{name}"].tobytes() == weight.tobytes(), name
    assert updated["loss"] == pytest.approx(logged("run")[0]["train/loss"]) and updated["counters/step"] == 1
    np.testing.assert_allclose(np.load("outputs.npy"), np.load("expected.npy"), rtol=1e-5, atol=1e-6)
    described = json.loads(Path("step/step.json").read_text())["inputs"]
    assert described["batch"] == {
        "x": {"shape": [8, 4], "dtype": "float32"},
        "y": {"shape": [8], "dtype": "int32"},
    }
    assert described["state"].keys() == load_file("step/state.safetensors").keys()
    for name, sign in {
        "jaxpr.txt": "dot_general[",
        "stablehlo.mlir": "stablehlo.dot_general",
        "hlo.txt": "HloModule",
    }.items():
        assert sign in Path(f"step/step.{name}").read_text()


@pytest.mark.parametrize("platform", ["tpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_sharded_step_is_lowered_in_its_accelerators_form(platform, project, onward_cli):
    sharding = "sharding={fsdp: true, mesh: {model: 2}, rules: {hidden/kernel: [null, model]}}"
    command = [
        "export",
        project,
        sharding,
        "microbatches=2",
        "precision=bfloat16",
        "--what",
        "train-step",
        "--devices",
        4,
    ]
    assert (
        "optimized HLO (step.hlo.txt) was not written"
        in onward_cli(*command, "--platform", platform, "--out", "step").err
    )
    step = load("step/step.jaxexport")
    assert (step.platforms, step.nr_devices) == ((platform,), 4) and not Path("step/step.hlo.txt").exists()
    assert "stablehlo.case" not in step.mlir_module()  # The CPU's guard against NaN is a branch.
    kernel = json.loads(Path("step/step.json").read_text())["inputs"]["state"]["model/hidden/kernel"]
    assert kernel["sharding"] == ["data", "model"]


@pytest.mark.slow
def test_a_sharded_step_runs_once_its_state_is_on_that_many_devices(project, onward_cli):
    onward_cli("export", project, "sharding=fsdp", "--what", "train-step", "--devices", 2, "--out", "step")
    onward_cli("train", project, "duration=1", "--out", "run")
    state, *others = (load_file(f"step/{name}.safetensors") for name in ("state", "batch", "constants"))
    state = jax.device_put(state, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P()))
    report = load("step/step.jaxexport").call(state, *others)[1]
    assert float(report["loss"]) == pytest.approx(logged("run")[0]["train/loss"], rel=1e-5)


@pytest.mark.slow
def test_ragged_tuples_and_a_context_are_exported_from_a_run(project, onward_cli):
    (project / "other.py").write_text(OTHER)
    names = {
        "model": "model",
        "data.train": "strokes",
        "context": "teacher",
        "predict": "predict",
        "loss": "loss",
    }
    settings = [f"{key}=project/other.py:{name}" for key, name in names.items()]
    onward_cli("train", project, *settings, "data.eval.val=null", "duration=2", "--out", "run")
    onward_cli("export", "run", "--what", "predict", "--out", "predict.bin")
    outputs = load("predict.bin").call(
        {"x": np.ones((3, 11, 4), np.float32), "x_mask": np.ones((3, 11), bool)}
    )
    np.testing.assert_allclose(outputs["sums"], [33 * onward.load_weights("run")["w"].sum()] * 3, rtol=1e-5)
    assert (
        "padded lengths of the first batch"
        in onward_cli("export", "run", "--what", "train-step", "--out", "step").err
    )
    inputs = [load_file(f"step/{name}.safetensors") for name in ("state", "batch", "constants")]
    state, report = load("step/step.jaxexport").call(*inputs)
    assert state["counters/step"] == 3 and report["applied"]


def test_a_predictor_that_needs_the_batchs_size_is_explained(project, onward_cli):
    (project / "other.py").write_text(OTHER)
    err = onward_cli(
        "export", project, "predict=project/other.py:counted", "--what", "predict", "--out", "p", code=1
    ).err
    assert (
        "other.py" in err
        and "x.shape[0] instead of len(x)" in err
        and not list(Path().glob("*p.partial"))
        and not Path("p").exists()
    )


def test_weights_come_back_through_a_warm_start(project, onward_cli):
    trained = line_trainer(ema=0.5)
    trained.fit(blobs(), batch_size=8, duration=3, out="python", verbose=0)
    onward_cli("export", "python", "--what", "weights", "--out", "w.safetensors")
    (other := line_trainer()).warm_start("w.safetensors", verbose=0)
    assert np.array_equal(other.model["w"], trained.model["w"])
    onward_cli("export", "python", "eval.ema=true", "--what", "weights", "--out", "ema.safetensors")
    assert np.array_equal(load_file("ema.safetensors")["w"], trained.ema_model["w"])
    assert (
        "started from Python" in onward_cli("export", "python", "--what", "predict", "--out", "p", code=2).err
    )
    assert (
        "untrained"
        in onward_cli("export", project, "--what", "weights", "--out", "w.safetensors", "--overwrite").err
    )
    assert load_file("w.safetensors")["hidden/kernel"].shape == (4, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--what weights --out project/model.py", "already exists. Nothing was written"),
        ("--what train-step --out earlier", "add --overwrite"),
        ("--what train-step --out project --overwrite", "contains other files"),
        ("--what weights --out project --overwrite", "contains other files"),
        ("--what train-step --out project/model.py --overwrite", "is a file"),
        ("--what train_step --out new", "Did you mean 'train-step'?"),
        ("--what predict --platform tpus --out new", "Did you mean 'tpu'?"),
        ("--what weights --platform tpu --out new", "has no effect"),
        ("--what weights --checkpoint best --out new", "applies to a run"),
    ],
)
def test_mistakes_are_explained_and_nothing_is_overwritten(flags, message, project, onward_cli, tmp_path):
    Path("earlier").mkdir()
    Path("earlier/step.json").write_text("{}")
    before = contents(tmp_path)
    assert message in onward_cli("export", project, *flags.split(), code=2).err
    assert contents(tmp_path) == before


def test_overwrite_replaces_an_earlier_training_step(project, onward_cli):
    command = "export", project, "--what", "train-step", "--out", "step"
    onward_cli(*command, "data.batch_size=4")
    earlier = contents(Path("step"))
    onward_cli(*command, "--overwrite")
    later = contents(Path("step"))
    assert later.keys() == earlier.keys() and later != earlier
    assert not list(Path().glob(".*"))


@pytest.mark.slow
def test_inspect_and_the_exported_step_know_what_is_unfrozen_by_then(project, onward_cli):
    overrides = "freeze=hidden", "unfreeze={hidden: 2 steps}", "duration=4"
    rows = json.loads(onward_cli("inspect", project, *overrides, "--json").out)["parameters"]
    assert {row["kind"] for row in rows if row["name"].startswith("hidden/")} == {"frozen"}
    onward_cli("train", project, *overrides, "--out", "run")
    onward_cli("export", "run", "--what", "train-step", "--out", "step")
    step = jax.export.deserialize(bytearray(Path("step/step.jaxexport").read_bytes()))
    inputs = [load_file(f"step/{name}.safetensors") for name in ("state", "batch", "constants")]
    state, _ = step.call(*inputs)
    assert not np.array_equal(state["model/hidden/kernel"], inputs[0]["model/hidden/kernel"])

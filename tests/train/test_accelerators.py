"""What a GPU or a TPU gets, as far as a CPU can show it."""

import errno
import fcntl
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from onward.cpu.chunks import Chunk
from onward.engine.compiled import compiler_options
from onward.train import chunking, queue
from onward.train.core import TrainerCore
from onward.utils import accelerators, files
from tests.support import (
    assert_close,
    blobs,
    finish,
    line_trainer,
    lowered_update,
    net_trainer,
    pretend_platform,
    record_of,
    start,
)

QUIET = {"batch_size": 8, "verbose": 0}


@pytest.mark.parametrize(
    ("platform", "settings", "said"),
    [
        ("gpu", {}, ["deterministic, so a resumed run ends with the same bits", "rounded to TF32"]),
        ("gpu", {"deterministic": False}, ["not deterministic", "(deterministic: false)"]),
        ("tpu", {"deterministic": False}, ["ends with the same bits", "rounded to bfloat16"]),
        ("tpu", {"precision": {"matmul": "highest"}}, ["computed with the precision highest"]),
    ],
)
def test_the_start_says_what_holds_and_the_run_records_it(platform, settings, said, tmp_path, capsys):
    trainer = pretend_platform(line_trainer(**settings), platform)
    trainer.fit(blobs(), batch_size=8, duration=1, out=tmp_path)
    err = " ".join(capsys.readouterr().err.split())
    assert all(part in err for part in said), err
    is_asked_for = compiler_options(trainer._core.train_step).get("xla_gpu_deterministic_ops", False)
    assert is_asked_for == (platform == "gpu" and not settings)
    [recorded] = record_of(tmp_path)["starts"]
    assert recorded["deterministic"] == settings.get("deterministic", True)
    assert recorded["matmul_precision"] == settings.get("precision", {}).get("matmul", "default")


@pytest.mark.parametrize("chosen", [None, "high", "highest"])
def test_the_precision_reaches_every_product_of_the_update_and_of_evaluation(chosen):
    trainer = net_trainer(precision={"matmul": chosen})
    core = trainer._core
    evaluation = core.evaluator.trace(core.state, blobs(8), None).lower()
    expected = (chosen or "default").upper()
    for program in (lowered_update(trainer, blobs(8)), evaluation):
        products = [line for line in program.as_text().splitlines() if "dot_general" in line]
        assert products and all(f"precision = [{expected}, {expected}]" in line for line in products)
    assert jax.config.jax_default_matmul_precision is None


def test_the_versions_of_a_gpu_s_libraries_are_found(tmp_path, monkeypatch):
    installed = {
        "nvidia_cudnn_cu12": "9.8",
        "nvidia_nccl_cu13": "2.27",
        "nvidia_cuda_runtime": "13.0",
        "libtpu": "0.1",
    }
    for name, version in installed.items():
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(accelerators, "_NVIDIA_DRIVER", tmp_path / "missing")
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    found = accelerators.library_versions(types.SimpleNamespace(platform="gpu", client=client))
    assert found == {"backend": "PJRT C API cuda 13000", "cuda": "13.0", "cudnn": "9.8", "nccl": "2.27"}
    assert (
        accelerators.library_versions(types.SimpleNamespace(platform="tpu", client=client))["libtpu"] == "0.1"
    )
    assert accelerators.library_versions(jax.devices()[0]) == {}


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("Tesla T4", 65),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
    ],
)
def test_a_device_s_peak_follows_from_its_kind(kind, teraflops):
    assert accelerators.peak_flops(kind) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize("recomputes", [False, True])
def test_mfu_and_tokens_per_second_follow_their_formulas(recomputes):
    def forward(model, x):
        return jnp.tanh(model["embedding"][x] @ model["hidden"]) @ model["head"]

    class Loss(onward.losses.Sequence):
        def __call__(self, model, batch):
            logits = (jax.checkpoint(forward) if recomputes else forward)(model, batch["x"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])

    model = {"embedding": np.ones((7, 4)), "hidden": np.ones((4, 6)), "head": np.ones((6, 7))}
    rows = [{"x": np.ones(length, int), "y": np.ones(length, int)} for length in (2, 5, 5, 4)]
    trainer = onward.Trainer(model, Loss(), optax.sgd(0.1))
    row = trainer.fit(rows, batch_size=4, duration=3, log={"peak_tflops": 1e-6}, verbose=0)[-1]
    steps_per_second = row["perf/examples_per_second"] / 4
    flops = 3 * 2 * (4 * 5) * (4 * 6 + 6 * 7)  # The backward pass has twice the forward pass's products.
    assert row["perf/mfu"] == pytest.approx(steps_per_second * flops / 1e6, rel=0.01)
    assert row["perf/tokens_per_second"] == pytest.approx(steps_per_second * 16, rel=0.01)
    assert 0.1 < row["perf/peak_memory_gb"] < 100


def test_without_tokens_or_a_known_peak_neither_is_logged():
    row = line_trainer().fit(blobs(), duration=1, **QUIET)[-1]
    assert "perf/examples_per_second" in row and not {"perf/mfu", "perf/tokens_per_second"} & row.keys()


@pytest.mark.parametrize("workers", [0, {"count": 1, "kind": "thread"}])
@pytest.mark.parametrize("is_short", [True, False])
def test_short_updates_go_in_chunks_and_long_ones_find_their_batch_on_the_device(
    is_short, workers, monkeypatch, compilations, capsys
):
    batches = []
    reads = []

    def update(core, batch, *arguments, original=TrainerCore.update):
        batches.append(batch)
        return original(core, batch, *arguments)

    def device_get(tree, original=jax.device_get):
        reads.append(tree)
        return original(tree)

    monkeypatch.setattr(chunking, "_SHORT_FLOPS", 10**9 if is_short else 1)
    monkeypatch.setattr(queue.StepQueue, "is_idle", False)
    monkeypatch.setattr(queue, "_SECONDS_TO_GATHER", float("inf"))
    monkeypatch.setattr(queue, "_SECONDS_AHEAD", 1e6)
    monkeypatch.setattr(queue._Dispatch, "is_done", True)
    monkeypatch.setattr(TrainerCore, "update", update)
    monkeypatch.setattr(jax, "device_get", device_get)
    trainer = pretend_platform(line_trainer(), "gpu")
    trainer.fit(blobs(), duration=20, workers=workers, log={"every": 10}, **QUIET)
    if is_short:
        assert all(isinstance(batch, Chunk) for batch in batches) and len(batches) < 6
    else:
        assert len(batches) == 20 and all(isinstance(batch["x"], jax.Array) for batch in batches[4:])
    assert len([read for read in reads if "outcome" in read]) == len(batches)
    assert compilations.count("jit(_update)") == 1 and not capsys.readouterr().err
    monkeypatch.undo()
    on_cpu = line_trainer()
    on_cpu.fit(blobs(), duration=20, **QUIET)
    assert_close(trainer.model, on_cpu.model)


def test_whether_updates_are_short_does_not_depend_on_what_is_unfrozen_yet(monkeypatch):
    def capacity(step):
        trainer = pretend_platform(net_trainer(freeze="hidden", unfreeze={"hidden": 5}), "gpu")
        trainer._core.train_step = trainer._core.train_step.at_step(step)
        return chunking.Chunking(trainer._core, None).capacity(blobs(8))

    # With `hidden` frozen, an update has 1,664 operations, and with it 2,176.
    for limit, is_short in ((2000, False), (2200, True)):
        monkeypatch.setattr(chunking, "_SHORT_FLOPS", limit)
        assert [capacity(0) > 1, capacity(9) > 1] == [is_short, is_short]


def test_running_out_of_memory_names_the_settings_and_the_sizes():
    def loss(model, batch):
        rows = jnp.broadcast_to(model["w"][0] * batch["x"][:, :1], (8, 2**23))
        pairs = jax.lax.optimization_barrier(rows[:, :, None] * rows[:, None, :])
        return jnp.sin(pairs @ pairs).sum((1, 2))

    trainer = onward.Trainer({"w": np.ones(250_000, np.float32)}, loss, optax.adam(0.1))
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        trainer.fit(blobs(), duration=1, **QUIET)
    assert isinstance(caught.value, onward.OnwardError)
    for part in (
        "`microbatches` (now 1)",
        "`recompute`",
        "`precision` (now float32)",
        "`sharding: fsdp`",
        " PB)",
    ):
        assert part in str(caught.value)
    assert "1 MB of weights, 2 MB of optimizer state, 1 MB of gradients" in str(caught.value)
    assert "a batch of 8" in str(caught.value)


def test_a_model_that_does_not_fit_is_explained_too():
    with pytest.raises(onward.OnwardError, match=r"(?s)ran out of memory.*sharding: fsdp"):
        onward.Trainer(lambda: {"w": jnp.ones((2**24, 2**24))}, lambda model, batch: 0.0, optax.sgd(0.1))


def test_a_trainer_on_another_device_builds_its_model_there():
    built_on = set()

    def build(key):
        weights = jax.random.normal(key, (4,))
        built_on.update(weights.devices())
        return {"w": weights}

    onward.Trainer(build, lambda model, batch: 0.0, devices=[2])
    assert built_on == {jax.devices()[2]}


def test_the_command_keeps_everything_on_the_chosen_device(project, onward_cli):
    onward_cli("train", project, "duration=1", "--devices", "2,")
    assert jnp.ones(1).devices() == {jax.devices()[2]}


def test_a_transform_in_jax_runs_on_the_cpu_that_a_worker_would_use():
    used = set()

    def transform(batch, rng):
        used.update(jnp.ones(1).devices())
        return batch

    with jax.default_device(jax.devices()[3]):  # It stands in for a GPU.
        line_trainer().fit(blobs(), duration=2, transform=transform, **QUIET)
    assert used == {jax.devices()[0]}


@pytest.mark.parametrize(
    ("platforms", "visible", "listed", "is_said"),
    [
        (None, None, "GPU 0: NVIDIA T4", True),
        ("cpu", None, "GPU 0", False),
        (None, "", "GPU 0", False),
        (None, None, "", False),
    ],
)
def test_a_gpu_that_jax_does_not_use_gets_a_notice(
    platforms, visible, listed, is_said, tmp_path, monkeypatch
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(accelerators.glob, "glob", lambda pattern: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values={"jax_platforms": platforms}))
    notice = accelerators.unused_accelerator_notice()
    assert ("JAX can't use it, so Onward runs on the CPU" in (notice or "")) == is_said


def test_a_new_trainer_shows_that_notice_once(monkeypatch, capsys):
    from onward.train import core

    monkeypatch.setattr(core, "unused_accelerator_notice", lambda: "There is a GPU.")
    core._warn_of_unused_accelerator.cache_clear()
    line_trainer(), line_trainer()
    assert capsys.readouterr().err.count("There is a GPU.") == 1


def test_loading_weights_leaves_the_accelerator_alone(tmp_path):
    line_trainer().save(tmp_path)
    script = """
import json, sys, onward
from jax._src import xla_bridge
print(json.dumps([list(onward.load_weights(sys.argv[1])), xla_bridge.backends_are_initialized()]))
"""
    names, has_started = json.loads(finish(start(sys.executable, "-c", script, tmp_path))[0])
    assert sorted(names) == ["b", "w"] and not has_started


def test_a_download_needs_no_locks(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    np.savez(tmp_path / "data.npz", **blobs())
    assert len(onward.load_data(f"file://{tmp_path}/data.npz")) == 40


def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: asked.append(command))
    files.sync(tmp_path)
    assert asked == [51]


def test_windows_is_told_of_wsl():
    _, err = finish(
        start(sys.executable, "-c", "import sys, difflib; sys.platform = 'win32'; import onward"), 1
    )
    assert "install it inside WSL" in err

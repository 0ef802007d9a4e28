"""LoRA in each model library, against the same network written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from onward.optim.lora import merged
from onward.train.inference import state_to_evaluate
from tests.adapters.models import BUILDERS, call_natively
from tests.support import Net, blobs, classify, lowered_update, near, net_trainer, state_of, weights_of

BATCH = blobs(8)


def randomise_factors(trainer, seed=0):
    """B starts at zero, which would hide any mistake in A's gradient or in the merge."""
    core = trainer._core
    rng = np.random.default_rng(seed)
    names = [name for name in core.state.params if name.endswith(".lora_b")]
    noise = {name: rng.normal(0, 0.2, core.state.params[name].shape).astype(np.float32) for name in names}
    core.state = core.state.replace(params=core.state.params | core.placement.own(noise))
    return trainer


def gradients_of(trainer, batch):
    return trainer._core.compiled.gradients(*trainer._core.inputs(batch))


def trained_names(trainer):
    return sorted(trainer._core.state.params)


def mlp():
    rng = np.random.default_rng(0)
    shapes = {"first": (4, 6), "second": (6, 6), "head": (6, 3)}
    return {name: {"kernel": rng.normal(size=shape).astype(np.float32)} for name, shape in shapes.items()}


def logits_of(model, batch):
    hidden = jnp.tanh(batch["x"] @ model["first"]["kernel"])
    return jnp.tanh(hidden @ model["second"]["kernel"]) @ model["head"]["kernel"]


def mlp_loss(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits_of(model, batch), batch["y"])


def mlp_trainer(optimizer=None, lora=2, **options):
    return onward.Trainer(
        mlp(), mlp_loss, optimizer or onward.optimizer("adam", lr=0.05), lora=lora, **options
    )


def outputs_of(trainer, **options):
    return trainer.predict(BATCH, logits_of, **options)


def test_training_follows_a_hand_written_lora():
    trainer = mlp_trainer(optax.sgd(0.3), lora={"rank": 2, "alpha": 6}, train_only="head")
    base = mlp()
    params = {name: np.array(array) for name, array in trainer._core.state.params.items()}

    def loss(params):
        x = BATCH["x"]
        for name in ("first", "second"):
            low = x @ params[f"{name}/kernel.lora_a"].T @ params[f"{name}/kernel.lora_b"].T
            x = jnp.tanh(x @ base[name]["kernel"] + 3 * low)
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["head/kernel"], BATCH["y"]).mean()

    value_and_grad = jax.jit(jax.value_and_grad(loss))
    for _ in range(4):
        expected, gradients = value_and_grad(params)
        assert trainer.step(BATCH)["loss"] == near(expected)
        params = {name: params[name] - 0.3 * np.asarray(gradients[name]) for name in params}
    weights = weights_of(trainer)
    assert len(params) == 5
    for name, array in params.items():
        assert weights[name] == near(array, abs=1e-5)
    assert np.array_equal(weights["first/kernel"], base["first"]["kernel"])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("library", BUILDERS)
def test_each_library_has_the_gradients_of_its_merged_model(library, capsys):
    """By the chain rule, the factors' gradients follow from that of the plain model's kernel."""
    options = BUILDERS[library] | {"loss": onward.losses.Classification(), "optimizer": optax.sgd(0.1)}
    options |= {"model_losses": False, "recompute": [] if library == "pytree" else "block"}
    trainer = randomise_factors(onward.Trainer(**options, lora={"rank": 2, "alpha": 3}))
    [kernel] = trainer._core.train_step.objective.model.lora.kernels
    assert trained_names(trainer) == [f"{kernel}.lora_a", f"{kernel}.lora_b"]
    weights = weights_of(trainer)
    a, b = weights[f"{kernel}.lora_a"], weights[f"{kernel}.lora_b"]
    assert (a.shape, b.shape) == ((2, 4), (16, 2))
    as_matrix = np.transpose if kernel.endswith("kernel") else np.asarray
    plain = onward.Trainer(**options, train_only=kernel)
    plain.warm_start({kernel: weights[kernel] + as_matrix(1.5 * b @ a)}, verbose=0)

    full = as_matrix(gradients_of(plain, BATCH)[kernel])
    gradients = gradients_of(trainer, BATCH)
    assert gradients[f"{kernel}.lora_a"] == near(1.5 * b.T @ full, abs=1e-6)
    assert gradients[f"{kernel}.lora_b"] == near(1.5 * full @ a.T, abs=1e-6)
    assert merged(weights)[kernel] == near(weights_of(plain)[kernel], abs=1e-6)
    expected = call_natively(plain.model, plain.state, BATCH["x"])
    assert call_natively(trainer.model, trainer.state, BATCH["x"]) == near(expected, abs=1e-5)
    assert trainer.evaluate(BATCH)["loss"] == near(plain.evaluate(BATCH)["loss"])
    assert "LoRA" not in "".join(capsys.readouterr())


def test_the_factors_start_as_in_peft_and_follow_the_seed():
    def start(seed):
        model = {"kernel": np.zeros((400, 30), np.float32)}
        return weights_of(onward.Trainer(model, lambda model, batch: 0.0, lora=True, seed=seed))

    first = start(1)
    assert first["kernel.lora_a"].shape == (8, 400)
    assert 0.049 < np.abs(first["kernel.lora_a"]).max() <= 0.05
    assert first["kernel.lora_a"].std() == near(0.05 / np.sqrt(3), rel=0.03)
    assert not first["kernel.lora_b"].any()
    assert first["lora.scale"] == 1
    assert np.array_equal(first["kernel.lora_a"], start(1)["kernel.lora_a"])
    assert not np.array_equal(first["kernel.lora_a"], start(2)["kernel.lora_a"])


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 4, rngs=rngs)
        self.conv = nnx.Conv(4, 4, 3, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.mlp = nnx.Dict(up=nnx.Linear(4, 4, rngs=rngs), warm_up=nnx.Linear(4, 4, rngs=rngs))
        self.lm_head = nnx.Linear(4, 5, rngs=rngs)


ATTENTION = ["attention/key", "attention/out", "attention/query", "attention/value"]


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"lora": 2}, [*ATTENTION, "mlp/up", "mlp/warm_up"]),
        ({"lora": {"targets": "up"}}, ["mlp/up"]),
        ({"lora": {"targets": ["attention.query", "conv"]}}, ["attention/query", "conv"]),
        ({"lora": {"targets": ["all-linear", "lm_head"]}, "freeze": "mlp"}, [*ATTENTION, "lm_head"]),
        ({"lora": 2, "train_only": "attention"}, ["mlp/up", "mlp/warm_up"]),
    ],
)
def test_targets(options, layers):
    trainer = onward.Trainer(Mixed, lambda model, batch: 0.0, **options)
    adapted = [name for name in trained_names(trainer) if name.endswith(".lora_a")]
    assert adapted == [f"{layer}/kernel.lora_a" for layer in layers]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": {"targets": "secnd"}}, "lora.targets: 'secnd' matches no dense .* Did you mean 'second'"),
        ({"lora": {"targets": []}}, "lora.targets: the list is empty"),
        ({"lora": {"targets": "head"}, "train_only": "head"}, "every kernel that 'head' matches is in"),
        ({"lora": {"r": 4}}, "lora.r: unknown key.*`rank`"),
        ({"lora": 0}, "lora.rank"),
        ({"lora": 10**6}, "lora.rank"),
        ({"lora": {"dropout": 1}}, "lora.dropout"),
        ({"unfreeze": {"head": 2}}, "only its targets and the weights in `train_only`"),
        ({"lora": None, "precision": {"frozen": "bfloat16"}}, "precision.frozen: no weight stays frozen"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(onward.UsageError, match=message):
        mlp_trainer(**options)


def test_a_model_without_hidden_dense_layers_needs_targets():
    with pytest.raises(onward.UsageError, match=r"no dense layer before its output layer.*head/kernel"):
        onward.Trainer({"head": mlp()["head"]}, mlp_loss, lora=2)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"precision": "bfloat16"}])
def test_an_update_computes_nothing_of_a_kernels_size(options):
    def build(rngs):
        return nnx.Sequential(nnx.Linear(4, 23, rngs=rngs), nnx.Linear(23, 29, rngs=rngs))

    def full_size_operations(**settings):
        trainer = onward.Trainer(build, classify, optax.adam(0.1), **options, **settings)
        lines = lowered_update(trainer, BATCH).as_text().splitlines()
        results = [
            line
            for line in lines
            if any(size in line.rpartition("tensor<")[2] for size in ("23x29", "29x23"))
        ]
        return {
            name for name in ("dot_general", "add", "multiply") for line in results if f".{name} " in line
        }

    assert full_size_operations() == {"dot_general", "add", "multiply"}
    assert full_size_operations(lora={"rank": 2, "dropout": 0.1}) == set()


def test_dropout_applies_to_the_inputs_of_the_factors_and_only_in_training():
    def loss(model, x):
        outputs = x @ model["kernel"]
        return outputs.mean(), {"output": outputs[:, 0]}

    model = {"kernel": np.full((1, 1), 10, np.float32)}
    trainer = onward.Trainer(model, loss, optax.sgd(0.0), lora={"rank": 1, "dropout": 0.25})
    weights = weights_of(randomise_factors(trainer))
    change = (weights["kernel.lora_b"] @ weights["kernel.lora_a"]).item()
    x = np.ones((2000, 1), np.float32)
    first, second = (np.asarray(trainer.step(x, per_example=True)["output"]) for _ in range(2))
    is_dropped = first == 10
    assert is_dropped.mean() == near(0.25, abs=0.03)
    assert first[~is_dropped] == near(10 + change / 0.75, rel=1e-6)
    assert not np.array_equal(first, second)
    assert trainer.evaluate_examples(x)["output"] == near(10 + change, rel=1e-6)


@pytest.mark.slow
def test_a_run_resumes_with_the_same_bits(tmp_path):
    def fit(out, duration):
        trainer = net_trainer(
            lora={"rank": 2, "dropout": 0.2}, train_only="head", ema=0.9, precision={"frozen": "bfloat16"}
        )
        trainer.fit(blobs(), batch_size=8, duration=duration, out=tmp_path / out, verbose=0)
        return {name: array.tobytes() for name, array in state_of(trainer).items()}

    partly = fit("resumed", 3)
    assert fit("resumed", 7) == fit("whole", 7) != partly


def test_a_lora_run_gives_its_fine_tuned_weights_to_a_warm_start(tmp_path):
    trainer = randomise_factors(mlp_trainer(lora={"rank": 2, "alpha": 5}))
    trainer.save(tmp_path)
    for lora in (None, 3):
        other = randomise_factors(mlp_trainer(lora=lora), seed=1)
        report = other.warm_start(tmp_path, verbose=0)
        assert (len(report.loaded), report.missing, report.unused) == (3, [], [])
        assert outputs_of(other) == near(outputs_of(trainer), abs=1e-5)
    assert outputs_of(trainer) != near(logits_of(mlp(), BATCH), abs=1e-2)


def test_restore_refuses_another_alpha(tmp_path):
    mlp_trainer(lora={"rank": 2, "alpha": 5}).save(tmp_path)
    mlp_trainer(lora={"rank": 2, "alpha": 5}).restore(tmp_path)
    with pytest.raises(onward.UsageError, match="trained with an alpha of 5, but this trainer's is 2"):
        mlp_trainer().restore(tmp_path)


def test_an_accepted_change_of_alpha_reaches_the_saved_weights(tmp_path):
    options = {"batch_size": 8, "out": tmp_path, "verbose": 0}
    mlp_trainer().fit(blobs(), duration=2, **options)
    trainer = mlp_trainer(lora={"rank": 2, "alpha": 7})
    with pytest.raises(onward.UsageError, match=r"lora\.alpha"):
        trainer.fit(blobs(), duration=3, **options)
    trainer.fit(blobs(), duration=3, accept_changes=True, **options)
    saved = merged(onward.load_weights(tmp_path))
    assert saved["first/kernel"] == near(trainer.model["first"]["kernel"], abs=1e-6)


def test_assigning_a_model_keeps_the_factors_of_unchanged_kernels():
    trainer = randomise_factors(mlp_trainer())
    before = weights_of(trainer)
    model = trainer.model
    model["first"]["kernel"] *= 2
    trainer.model = model
    after = weights_of(trainer)
    assert outputs_of(trainer) == near(logits_of(model, BATCH), abs=1e-5)
    assert not after["first/kernel.lora_b"].any()
    for name in ("second/kernel", "second/kernel.lora_a", "second/kernel.lora_b", "first/kernel.lora_a"):
        assert np.array_equal(after[name], before[name])
    assert np.isfinite(trainer.step(BATCH)["loss"])


def test_pruning_sees_the_merged_kernels():
    trainer = randomise_factors(mlp_trainer())
    plain = onward.Trainer(trainer.model, mlp_loss)
    assert trainer.prune(0.5, match="first") == plain.prune(0.5, match="first")
    for name, layer in plain.model.items():
        assert np.array_equal(trainer.model[name]["kernel"], layer["kernel"])


def test_the_ema_averages_the_factors():
    def loss(model, batch, ema):
        return mlp_loss(model, batch), {"average": mlp_loss(ema, batch)}

    trainer = onward.Trainer(mlp(), loss, optax.adam(0.1), lora=2, ema=0.5)
    for _ in range(3):
        trainer.step(BATCH)
    state = state_of(trainer)
    change = state["ema/first/kernel.lora_b"] @ state["ema/first/kernel.lora_a"]
    assert trainer.ema_model["first"]["kernel"] == near(mlp()["first"]["kernel"] + change.T, abs=1e-6)
    assert outputs_of(trainer, ema=True) == near(logits_of(trainer.ema_model, BATCH), abs=1e-5)
    expected = mlp_loss(trainer.ema_model, BATCH).mean()
    assert trainer.step(BATCH)["average"] == near(expected)


def test_unfreeze_starts_a_layers_factors_and_never_its_base():
    trainer = mlp_trainer(freeze="first/kernel", unfreeze={"first/kernel": 2})
    moved = []
    for _ in range(3):
        trainer.step(BATCH)
        moved.append([weights_of(trainer)[f"{name}/kernel.lora_b"].any() for name in ("first", "second")])
    assert moved == [[False, True], [False, True], [True, True]]
    assert "first/kernel" not in trained_names(trainer)


def test_each_phase_trains_the_factors_of_its_layers():
    phases = {
        "moving": {"loss": mlp_loss, "optimizer": optax.sgd(0.1), "train_only": "first"},
        "resting": {"loss": mlp_loss, "optimizer": optax.sgd(0.0), "train_only": "second"},
    }
    trainer = onward.Trainer(mlp(), phases=phases, lora=2)
    expected = -0.1 * gradients_of(mlp_trainer(), BATCH)["first/kernel.lora_b"]
    trainer.step(BATCH)
    assert weights_of(trainer)["first/kernel.lora_b"] == near(expected, abs=1e-6)
    assert not weights_of(trainer)["second/kernel.lora_b"].any()


def test_decay_l2_and_groups_apply_to_the_factors():
    optimizer = onward.optimizer("sgd", lr=0.5, weight_decay=0.1, groups={"*.lora_b": {"lr_factor": 2}})
    trainer = randomise_factors(onward.Trainer(mlp(), lambda model, batch: 0.0, optimizer, lora=2, l2=0.2))
    before = weights_of(trainer)
    trainer.step(BATCH)
    for name, factor in {"first/kernel": 1, "first/kernel.lora_a": 0.85, "first/kernel.lora_b": 0.7}.items():
        assert weights_of(trainer)[name] == near(factor * before[name])


def test_an_optax_mask_gets_the_factors_beside_their_layers():
    mask = {"hidden": {"kernel.lora_a": True, "kernel.lora_b": False}}
    optimizer = optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), mask))
    trainer = randomise_factors(onward.Trainer(Net, classify, optimizer, lora=2))
    before = weights_of(trainer)
    trainer.step(BATCH)
    changed = [name for name, array in weights_of(trainer).items() if not np.array_equal(array, before[name])]
    assert changed == ["hidden/kernel.lora_b"]


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": 2},
        {"devices": 2, "sharding": "fsdp"},
        {"devices": 4, "sharding": {"mesh": {"model": 2}, "rules": {"second": [None, "model"]}}},
        {"devices": 4},
        {"cpu_rewrites": False},
    ],
)
def test_the_way_of_running_leaves_the_result_alone(options):
    results = []
    for settings in ({}, options):
        trainer = mlp_trainer(optax.sgd(0.3), lora=3, precision={"frozen": "bfloat16"}, **settings)
        trainer.fit(blobs(), batch_size=8, duration=3, verbose=0)
        results.append(np.asarray(trainer.model["second"]["kernel"]))
    assert results[1] == near(results[0], abs=1e-5)
    assert results[0] != near(mlp()["second"]["kernel"], abs=0.02)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_keeps_the_factors_in_float32(precision):
    exact, lowered = (
        gradients_of(randomise_factors(mlp_trainer(precision=each)), BATCH) for each in ("float32", precision)
    )
    for name, gradient in lowered.items():
        assert gradient.dtype == np.float32
        assert gradient == near(exact[name], abs=0.05)
        assert not np.array_equal(gradient, exact[name])


def test_the_trained_adapter_has_the_factors_and_the_head():
    trainer = randomise_factors(mlp_trainer(lora={"rank": 2, "dropout": 0.1}, train_only="head"))
    core = trainer._core
    adapter = core.train_step.objective.model.lora.trained_adapter(state_to_evaluate(core, ema=False))
    assert (adapter.rank, adapter.alpha, adapter.dropout) == (2, 2, 0.1)
    assert list(adapter.weights) == ["head/kernel"]
    assert list(adapter.factors) == ["first/kernel", "second/kernel"]
    a, b = adapter.factors["first/kernel"]
    assert trainer.model["first"]["kernel"] == near(mlp()["first"]["kernel"] + (b @ a).T, abs=1e-6)


def test_a_config_trains_and_exports_with_lora(project, onward_cli, tmp_path):
    config = project / "config.yaml"
    config.write_text(
        config.read_text() + "lora: {rank: 2, targets: hidden}\nprecision: {frozen: bfloat16}\n"
    )
    onward_cli("train", config, "--out", "run", "duration=5")
    trainer = onward.load_run("run")
    assert weights_of(trainer)["hidden/kernel.lora_b"].any()
    onward_cli("export", "run", "--what", "predict", "--out", "exported")
    exported = jax.export.deserialize(bytearray((tmp_path / "exported").read_bytes()))
    x = BATCH["x"][:5]
    assert exported.call({"x": x}) == near(trainer.model(x), abs=1e-5)

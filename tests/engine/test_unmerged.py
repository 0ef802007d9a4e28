"""The ways in which a model may use an adapted kernel, each against plain JAX on the merged kernel."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import onward
from onward.optim.lora import merged
from tests.engine.test_lora import gradients_of, randomise_factors
from tests.support import lowered_update, near, weights_of

X = np.random.default_rng(1).normal(size=(5, 4)).astype(np.float32)
IMAGE = np.random.default_rng(2).normal(size=(2, 5, 4)).astype(np.float32)
CHANNELS_LAST = ("NWC", "WIO", "NWC")


def through_layers(w, x):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


def by_index(w, x):
    return lax.fori_loop(0, 3, lambda index, x: jnp.tanh(x @ w[index]), x)


def over_time(w, x):
    return lax.scan(lambda state, row: (jnp.tanh((state + row) @ w),) * 2, x[0], x, reverse=True)[1]


def convolve(w, x, **options):
    return lax.conv_general_dilated(IMAGE, w, (2,), "SAME", dimension_numbers=CHANNELS_LAST, **options)


# Each has the shapes of the kernel and of the bias that tells its axes, and what is done with the kernel.
KEPT_APART = {
    "transposed": ((6, 4), (4,), lambda w, x: x @ w.T),
    "on_the_left": ((4, 6), (6,), lambda w, x: w.T @ x.T),
    "scanned_layers": ((3, 4, 4), (3, 4), through_layers),
    "convolution": ((3, 4, 6), (6,), convolve),
    "twice": ((4, 6), (6,), lambda w, x: jnp.tanh(x @ w) @ w.T),
    "heads": ((4, 6), (6,), lambda w, x: jnp.einsum("bi,ihd->hbd", x, w.reshape(4, 2, 3))),
    "flattened_heads": ((4, 2, 3), (2, 3), lambda w, x: x @ w.reshape(4, 6)),
    "two_input_axes": ((2, 2, 6), (6,), lambda w, x: jnp.tensordot(x.reshape(5, 2, 2), w, 2)),
    "one_unit": ((4, 1), (1,), lambda w, x: x @ w[:, 0]),
    "new_axis": ((4, 6), (6,), lambda w, x: x[None] @ w[None]),
    "sliced": ((6, 6), (6,), lambda w, x: x @ lax.slice(w, (1, 0), (5, 6), (1, 2))),
    "split": ((4, 6), (6,), lambda w, x: (x @ jnp.split(w, 2, 1)[0]) * (x @ jnp.split(w, 2, 1)[1])),
    "joined": ((4, 6), (6,), lambda w, x: x @ jnp.concatenate([w, x.T, jnp.flip(w)], 1)),
    "annotated": ((4, 6), (6,), lambda w, x: x @ checkpoint_name(w.copy(), "w") + x @ lax.stop_gradient(w)),
    "nested": ((4, 6), (6,), jax.jit(jax.checkpoint(jax.vmap(lambda w, x: jnp.sin(x @ w), (None, 0))))),
    "branch": ((4, 6), (6,), lambda w, x: lax.cond(x.sum() > 99, lambda: x @ w, lambda: jnp.sin(x) @ w)),
    "recurrent": ((4, 4), (4,), over_time),
    "input_gradient": ((4, 6), (6,), lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w).sum())(x)),
    "indexed_layers": ((3, 4, 4), (3, 4), by_index),
    "layers_without_a_bias": ((3, 4, 4), (), through_layers),
    "mapped_layers": ((3, 4, 6), (3, 6), lambda w, x: jax.vmap(lambda layer: x @ layer)(w)),
    "transposed_convolution": (
        (3, 4, 6),
        (6,),
        lambda w, x: lax.conv_transpose(IMAGE, w[::-1], (2,), "SAME"),
    ),
}
MERGED = {
    "mul": ((4, 6), (6,), lambda w, x: x @ (w * x[0, :, None])),
    "reshape": ((6, 4), (4,), lambda w, x: x @ w.reshape(4, 6)),
    "gather": ((4, 6), (6,), lambda w, x: w[np.array([3, 0, 3])]),
    "conv_general_dilated": ((3, 2, 6), (6,), lambda w, x: convolve(w, x, feature_group_count=2)),
}


def check_gradients(shape, bias_shape, use, **options):
    def loss(model, x):
        return jnp.sin(use(model["kernel"], x * model["gain"])).sum()

    kernel = np.random.default_rng(0).normal(0, 0.5, shape).astype(np.float32)
    model = {"kernel": kernel, "bias": np.zeros(bias_shape, np.float32), "gain": np.float32(1)}
    lora = {"rank": 2, "alpha": 3, "targets": "kernel"}
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), lora=lora, train_only="gain", **options)
    weights = weights_of(randomise_factors(trainer))

    def on_merged(params):
        change = 1.5 * (params["kernel.lora_b"] @ params["kernel.lora_a"]).swapaxes(-1, -2)
        return loss({"kernel": weights["kernel"] + change.reshape(shape), "gain": params["gain"]}, X)

    gradients = gradients_of(trainer, X)
    expected = jax.jit(jax.grad(on_merged))({name: weights[name] for name in gradients})
    for name, gradient in gradients.items():
        assert gradient == near(expected[name], rel=1e-4, abs=1e-4)
    assert trainer.model["kernel"] == near(merged(weights)["kernel"], abs=1e-6)
    return trainer


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("use", KEPT_APART)
def test_the_factors_reach_the_product(use, capsys):
    check_gradients(*KEPT_APART[use])
    assert "LoRA" not in "".join(capsys.readouterr())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("use", ["convolution", "on_the_left", "scanned_layers", "joined", "nested"])
def test_a_base_in_16_bits_gives_the_gradients_of_its_rounded_values(use):
    trainer = check_gradients(*KEPT_APART[use], precision={"frozen": "bfloat16"})
    assert weights_of(trainer)["kernel"].dtype == jnp.bfloat16


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("operation", MERGED)
def test_another_use_is_right_too_and_is_warned_of_once(operation, capsys):
    trainer = check_gradients(*MERGED[operation])
    trainer.step(X[:3])
    shown = " ".join("".join(capsys.readouterr()).split())
    assert shown.count("LoRA has to form these kernels and their gradients in full: kernel.") == 1
    assert f"uses them in {operation}," in shown


def test_each_turn_of_a_scan_has_its_own_dropout_mask():
    def loss(model, x):
        _, outputs = lax.scan(lambda _, __: (None, x @ model["kernel"]), None, length=2)
        return outputs.mean(), {"differ": (outputs[0] != outputs[1])[:, 0]}

    model = {"kernel": np.ones((1, 1), np.float32)}
    trainer = randomise_factors(onward.Trainer(model, loss, optax.sgd(0.0), lora={"dropout": 0.5}))
    assert trainer.step(np.ones((1000, 1), np.float32))["differ"] == near(0.5, abs=0.06)


def test_recomputing_draws_the_same_dropout_masks():
    def gradients(**options):
        def build(rngs):
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))

        trainer = onward.Trainer(build, squares, optax.sgd(0.1), lora={"dropout": 0.5}, **options)
        return gradients_of(randomise_factors(trainer), X)

    recomputed = gradients(recompute="layers/*")
    for name, gradient in gradients().items():
        assert recomputed[name] == near(gradient, abs=1e-6)


def squares(model, x):
    return (model(x) ** 2).mean()


class StackedNnx(nnx.Module):
    def __init__(self, rngs):
        make = nnx.vmap(lambda key: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs.params(), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


class LinenLstm(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.RNN(linen.OptimizedLSTMCell(3))(x)


def keras_attention():
    x = keras.Input((5, 4))
    return keras.Model(x, keras.layers.MultiHeadAttention(2, 3, use_bias=False)(x, x))


# Each has a model, and the shapes of its factors A and B.
LAYERS = {
    "nnx_attention": (
        lambda rngs: nnx.MultiHeadAttention(2, 4, 6, use_bias=False, decode=False, rngs=rngs),
        {((2, 4), (6, 2)), ((2, 6), (4, 2))},
    ),
    "keras_attention": (keras_attention, {((2, 4), (6, 2)), ((2, 6), (4, 2))}),
    "nnx_scan": (StackedNnx, {((3, 2, 4), (3, 4, 2))}),
    "linen_lstm": (
        onward.linen(LinenLstm(), lambda model: model(IMAGE)),
        {((2, 4), (3, 2)), ((2, 3), (3, 2))},
    ),
    "keras_gru": (
        lambda: keras.Sequential([keras.Input((5, 4)), keras.layers.GRU(3)]),
        {((2, 4), (9, 2)), ((2, 3), (9, 2))},
    ),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_libraries_layers_are_adapted_without_merging(layer, capsys):
    model, shapes = LAYERS[layer]
    trainer = randomise_factors(onward.Trainer(model, squares, optax.sgd(0.1), lora=2))
    weights = weights_of(trainer)
    kernels = [name for name in weights if f"{name}.lora_a" in weights]
    assert {(weights[f"{name}.lora_a"].shape, weights[f"{name}.lora_b"].shape) for name in kernels} == shapes
    expected = squares(trainer.model, IMAGE)
    assert trainer.step(IMAGE)["loss"] == near(expected)
    assert "LoRA" not in "".join(capsys.readouterr())


@pytest.mark.real_compiler
def test_the_backward_pass_keeps_a_layers_output_and_not_its_two_terms():
    def loss(model, x):
        for gate, up in model:
            x = x + jax.nn.silu(x @ gate) * (x @ up)
        return x.sum()

    model = [[np.zeros((64, 64), np.float32)] * 2] * 8
    x = np.zeros((4, 256, 64), np.float32)
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), lora=2)
    # A block keeps five arrays of this size. With both terms of each product, it would keep seven.
    assert lowered_update(trainer, x).compile().memory_analysis().temp_size_in_bytes < 8 * 6 * x.nbytes

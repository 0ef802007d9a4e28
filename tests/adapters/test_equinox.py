import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import onward
from onward.utils.trees import named_leaves
from tests.support import assert_close, blobs, near, state_of, weights_of, write_checkpoint

BATCH = blobs(16)


def build(key):
    first, second, third = jax.random.split(key, 3)
    spectral = eqx.nn.SpectralNorm(eqx.nn.Linear(4, 5, key=first), "weight", key=third)
    norm = eqx.nn.BatchNorm(5, "batch", mode="ema")
    return eqx.nn.Sequential([spectral, norm, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Linear(5, 3, key=second)])


def loss(model, batch, state):
    logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch["x"], state)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), {}, state


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("recompute", [(), "layers/*"])
def test_stateful_layers_match_a_hand_written_loop(recompute):
    model, state = eqx.nn.make_with_state(build)(jax.random.key(0))
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), state=state, recompute=recompute)

    @eqx.filter_jit
    def update(model, state):
        gradients, state = eqx.filter_grad(lambda m: loss(m, BATCH, state)[::2], has_aux=True)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), state

    for _ in range(3):
        trainer.step(BATCH)
        model, state = update(model, state)
    assert_close(
        eqx.filter((trainer.model, trainer.state), eqx.is_array), eqx.filter((model, state), eqx.is_array)
    )
    assert trainer.evaluate(BATCH)["loss"] == near(loss(eqx.nn.inference_mode(model), BATCH, state)[0])
    assert all(name.startswith("layers/") for name in weights_of(trainer))


def test_a_save_that_numbered_the_states_arrays_still_fits(tmp_path):
    trainer, other = onward.Trainer(build, loss, optax.sgd(0.1)), onward.Trainer(build, loss, optax.sgd(0.1))
    trainer.step(BATCH)
    layout, arrays = trainer._core.train_step.objective.model.hand_state, state_of(trainer)
    old = {name: array for name, array in arrays.items() if name.removeprefix("model/") not in layout.names}
    old |= {f"model/state/{name}": np.array(leaf) for name, leaf in named_leaves(trainer.state).items()}
    assert old.keys() != arrays.keys()
    write_checkpoint(tmp_path / "old", old)
    other.restore(tmp_path / "old")
    restored = state_of(other)
    assert restored.keys() == arrays.keys()
    assert all(np.array_equal(restored[name], arrays[name]) for name in arrays)


def test_a_model_and_its_state_move_between_trainers():
    trained, other = onward.Trainer(build, loss, optax.sgd(0.1)), onward.Trainer(build, loss, seed=1)
    trained.step(BATCH)
    other.model = trained.model, trained.state
    assert all((array == weights_of(other)[name]).all() for name, array in weights_of(trained).items())
    with pytest.raises(onward.UsageError, match=r"state=trainer\.state"):
        onward.Trainer(trained.model, onward.losses.Classification())


def test_a_convolution_in_bfloat16_takes_float32_inputs():
    trainer = onward.Trainer(
        lambda key: eqx.nn.Conv1d(1, 1, 2, key=key), lambda m, x: m(x / 255), precision="bfloat16"
    )
    pixels = np.full((1, 4), 200, np.uint8)
    assert trainer.evaluate(pixels)["loss"] == near(trainer.model(pixels / 255).mean(), abs=0.01)


def test_a_state_from_another_model_is_refused():
    model, _ = eqx.nn.make_with_state(build)(jax.random.key(0))
    _, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema")
    with pytest.raises(onward.UsageError, match="belongs to a different model"):
        onward.Trainer(model, loss, state=state)

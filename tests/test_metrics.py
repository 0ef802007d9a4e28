import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from onward.metrics import Totals
from tests.support import Examples

SIZE = 23


def sequences(seed):
    rng = np.random.default_rng(seed)
    mask = np.arange(6) < rng.integers(0, 7, (SIZE, 1))
    x = np.where(mask[..., None], rng.normal(size=(SIZE, 6, 2)), np.nan).astype(np.float32)
    return {"x": x, "mask": mask, "weight": rng.uniform(size=SIZE).astype(np.float32)}


def measure(model, batch):
    values, weight = batch["x"] * model["w"], batch["weight"]
    masked = onward.mean(values**2, where=batch["mask"])
    return masked + 0.1 * onward.mean(weight) + model["w"] ** 2, {
        "array": jnp.stack([weight, weight**2], axis=1),
        "boolean": weight > 0.5,
        "scalar": weight.mean(),
        "weighted": onward.mean(weight, where=weight),
        "algebra": sum([1 - masked / 4, np.float32(2) * -onward.mean(weight), weight - masked]),
    }


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("batch_size", [1, 7, SIZE, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_float64_at_any_batch_size(batch_size, seed):
    data = sequences(seed)
    weight = data["weight"].astype(np.float64)
    masked = np.mean((1.5 * data["x"].astype(np.float64)[data["mask"]]) ** 2)
    expected = {
        "loss": masked + 0.1 * weight.mean() + 1.5**2,
        "array": np.mean([weight, weight**2]),
        "boolean": (weight > 0.5).mean(),
        "scalar": weight.mean(),
        "weighted": np.average(weight, weights=weight),
        "algebra": 1 - 1.25 * masked - weight.mean(),
    }
    source = Examples(data) if seed else data
    results = onward.Trainer({"w": 1.5}, measure).evaluate(source, batch_size)
    assert results == pytest.approx(expected, rel=2e-6)
    assert all(type(value) is float for value in results.values())
    assert not seed or source.reads == list(range(SIZE))


def test_a_fully_masked_batch_has_no_loss_and_no_gradient():
    def loss(model, batch):
        return onward.mean(model * batch["x"], where=batch["x"] > 5)

    trainer = onward.Trainer(np.float32(2), loss, optax.sgd(1.0))
    assert trainer.step({"x": np.ones(3)})["loss"] == 0
    assert (trainer.model, trainer.steps_skipped) == (2, 0)
    assert np.isnan(trainer.evaluate({"x": np.ones(3)})["loss"])


def test_half_precision_values_are_summed_in_float32():
    trainer = onward.Trainer({"w": 1.0}, lambda model, batch: batch["x"].astype(jnp.float16))
    assert trainer.evaluate({"x": np.full(5000, 100.0)}, 5000) == {"loss": 100.0}


def test_totals_lose_no_digits_over_many_batches():
    totals, tally = Totals(), {"loss": np.array([[0.1], [1.0]], np.float32)}
    for _ in range(100_000):
        totals.add(tally)
    assert totals.results()["loss"] == pytest.approx(float(np.float32(0.1)), rel=1e-10)


def test_evaluation_holds_a_constant_number_of_arrays():
    live = []
    data = Examples({"x": np.ones((300, 1))}, lambda reads: live.append(len(jax.live_arrays())))
    onward.Trainer({"w": 1.0}, lambda model, batch: batch["x"]).evaluate(data, 1)
    assert max(live[200:]) <= max(live[5:50])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: onward.mean(np.ones((4, 3)), where=np.ones(3)), r"\(4, 3\) and a mask of shape \(3,\)"),
        (lambda: onward.mean(np.ones(4), where=np.ones((4, 1))), "leading axes"),
        (lambda: onward.mean(np.ones(4)) * np.ones(4), "only be multiplied or divided by a scalar"),
        (
            lambda: onward.mean(np.ones(4)) / onward.mean(np.ones(4)),
            "only be multiplied or divided by a scalar",
        ),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()


def test_a_loss_that_is_jitted_already_can_return_a_mean():
    loss = jax.jit(lambda model, batch: onward.mean(model["w"] * batch["x"], where=batch["x"] > 1) + 1)
    assert onward.Trainer({"w": 2.0}, loss).evaluate({"x": np.arange(4.0)}, batch_size=3) == {"loss": 6}

"""`phases`: several losses and optimizers over parts of one model, against a hand-written loop."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import assert_close, fingerprint_of, logged, near, same_bits, state_of

RNG = np.random.default_rng(0)
BATCH = {
    "real": RNG.normal(2, 1, (8, 2)).astype(np.float32),
    "noise": RNG.normal(size=(8, 2)).astype(np.float32),
}
MODEL = {
    "critic": {"w": np.float32([0.3, -0.2])},
    "generator": {"w": np.eye(2, dtype=np.float32), "b": np.zeros(2, np.float32)},
}


def fakes(model, batch):
    return batch["noise"] @ model["generator"]["w"] + model["generator"]["b"]


def critic_loss(model, batch):
    real = batch["real"] @ model["critic"]["w"]
    return jax.nn.softplus(-real) + jax.nn.softplus(fakes(model, batch) @ model["critic"]["w"]), {
        "real": real
    }


def generator_loss(model, batch):
    return jax.nn.softplus(-fakes(model, batch) @ model["critic"]["w"])


def gan(critic=(), generator=(), **options):
    adam = onward.optimizer("adam", 0.1, b1=0.5)
    momentum = onward.optimizer("momentum", 0.05, clip=0.3)
    phases = {
        "critic": {
            "loss": critic_loss,
            "optimizer": adam,
            "train_only": "critic",
            "repeat": 2,
            **dict(critic),
        },
        "generator": {
            "loss": generator_loss,
            "optimizer": momentum,
            "train_only": "generator",
            **dict(generator),
        },
    }
    return onward.Trainer(MODEL, phases=phases, **options)


def by_hand(steps, generator_start=0):
    """Returns the model, its EMA, and the losses of each step."""
    model = MODEL
    optimizers = {
        "critic": optax.adam(0.1, b1=0.5),
        "generator": optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.05, momentum=0.9)),
    }
    moments = {name: optimizer.init(model[name]) for name, optimizer in optimizers.items()}
    gradient_of = {
        "critic": jax.jit(jax.value_and_grad(lambda model: critic_loss(model, BATCH)[0].mean())),
        "generator": jax.jit(jax.value_and_grad(lambda model: generator_loss(model, BATCH).mean())),
    }
    ema = optax.ema(0.9)
    ema_state = ema.init(model)
    losses = []
    for step in range(steps):
        seen = {"critic": [], "generator": []}
        for name in ("critic", "critic", "generator"):
            value, gradients = gradient_of[name](model)
            seen[name].append(value)
            if name == "critic" or step >= generator_start:
                updates, moments[name] = optimizers[name].update(gradients[name], moments[name])
                model = model | {name: optax.apply_updates(model[name], updates)}
        average, ema_state = ema.update(model, ema_state)
        losses.append({name: np.mean(values) for name, values in seen.items()})
    return model, average, losses


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "options", [{}, {"devices": 2, "sharding": "fsdp"}, {"devices": 4}, {"microbatches": 2}]
)
def test_phases_train_in_order_as_a_hand_written_loop_does(options):
    trainer = gan(ema=0.9, **options)
    history = trainer.fit(BATCH, batch_size=8, duration=6, eval={"val": BATCH}, verbose=0)
    model, average, losses = by_hand(6)
    assert_close(trainer.model, model)
    assert_close(trainer.ema_model, average)
    for row, expected in zip(history, losses, strict=True):
        assert row["train/critic/loss"] == near(expected["critic"])
        assert row["train/generator/loss"] == near(expected["generator"])
        assert row["train/loss"] == near(sum(expected.values()))
        assert row["lr"] == 0.1
    assert history[-1]["val/generator/loss"] == near(generator_loss(model, BATCH).mean())
    assert history[-1]["val/critic/real"] == near(critic_loss(model, BATCH)[1]["real"].mean())


def test_a_phase_can_wait_for_its_weights_to_thaw():
    trainer = gan(freeze="generator", unfreeze={"generator": 2})
    for _ in range(4):
        trainer.step(BATCH)
    assert_close(trainer.model, by_hand(4, generator_start=2)[0])


def spoilt(loss):
    def at_the_second_step(model, batch, step):
        result = loss(model, batch)
        values = result[0] if isinstance(result, tuple) else result
        return values * jnp.where(step == 1, jnp.nan, 1)

    return at_the_second_step


@pytest.mark.parametrize(("phase", "loss"), [("critic", critic_loss), ("generator", generator_loss)])
def test_a_nan_in_one_phase_undoes_all_and_is_blamed_on_that_phase(phase, loss):
    trainer = gan(**{phase: {"loss": spoilt(loss)}})
    with pytest.raises(onward.NonFiniteError) as error:
        trainer.fit(BATCH, batch_size=8, duration=3, verbose=0)
    assert f"found in the loss of the phase '{phase}', and the gradient of {phase}/" in str(error.value)
    assert_close(trainer.model, by_hand(1)[0])
    trainer.fit(BATCH, batch_size=8, duration=3, nonfinite="skip", verbose=0)
    assert trainer.steps_skipped == 1
    assert_close(trainer.model, by_hand(2)[0])


def test_an_overflow_in_float16_lowers_the_loss_scale_and_is_no_divergence():
    def steep(model, batch):
        return 100 * critic_loss(model, batch)[0].astype(jnp.float32)

    trainer = gan(critic={"loss": steep}, precision="float16")
    history = trainer.fit(BATCH, batch_size=8, duration=12, verbose=0)
    assert 0 < trainer.steps_skipped < 12
    assert history[-1]["loss_scale"] == 2 ** (15 - trainer.steps_skipped)


def test_every_turn_draws_its_own_key_and_every_layer_is_in_training_mode():
    def noisy(model, batch, key):
        draw = jax.random.uniform(key)
        sums = onward.statistic((draw, draw**2, 1), lambda s: s[1] / s[2] - (s[0] / s[2]) ** 2)
        return model["norm"](batch).sum() * model["gain"], {"draw": draw, "spread": sums}

    def build(rngs):
        return {"norm": nnx.BatchNorm(2, momentum=0.5, rngs=rngs), "gain": 1.0}

    phases = {
        "a": {"loss": noisy, "train_only": "gain", "repeat": 2},
        "b": {"loss": noisy, "train_only": "gain"},
    }
    trainer = onward.Trainer(build, optimizer=optax.sgd(0.1), phases=phases)
    metrics = trainer.step(BATCH["real"])
    assert metrics["a/spread"] > 1e-6 and metrics["a/draw"] != metrics["b/draw"]
    assert trainer.model["norm"].mean[...] == near(BATCH["real"].mean(0) * (1 - 0.5**3))


def test_weights_that_no_phase_trains_are_named(capsys):
    gan(generator={"train_only": "generator/w"}).fit(BATCH, batch_size=8, duration=1, verbose=0)
    assert "get no gradient, so they can't learn: generator/b." in capsys.readouterr().err


def test_a_run_of_phases_resumes_with_the_same_bits_and_refuses_changes(tmp_path):
    def fit(out, duration, **changed):
        trainer = gan(**changed)
        trainer.fit(BATCH, batch_size=4, duration=duration, out=out, log={"every": 1}, verbose=0)
        return trainer

    expected = fit(tmp_path / "alone", 7)
    fit(tmp_path / "resumed", 3)
    np.testing.assert_equal(state_of(fit(tmp_path / "resumed", 7)), state_of(expected))
    assert logged(tmp_path / "resumed") == logged(tmp_path / "alone")
    with pytest.raises(onward.UsageError, match=r"phases.critic.repeat: 2 -> 3"):
        fit(tmp_path / "resumed", 8, critic={"repeat": 3})


def test_a_learning_rate_override_reaches_every_phase():
    trainer = gan()
    trainer.step(BATCH, lr=0.0)
    assert same_bits(trainer.model, MODEL)


ADAM = onward.optimizer("adam")
PLAIN = {"loss": generator_loss}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "but got none. Pass one, or `phases`"),
        ({"loss": generator_loss, "phases": {"a": PLAIN}}, "loss: each of the `phases` has its own loss"),
        (
            {"optimizer": ADAM, "phases": {"a": PLAIN | {"optimizer": ADAM}}},
            "optimizer: each of the `phases`",
        ),
        ({"phases": {"a": PLAIN | {"optimizer": ADAM}, "b": PLAIN}}, "phases.b.optimizer: required"),
        ({"phases": [PLAIN]}, "phases: expected phases by name"),
        ({"phases": {"a/b": PLAIN}}, "without '/'"),
        ({"phases": {"a": PLAIN | {"repeats": 2}}}, "phases.a.repeats: unknown key. Did you mean 'repeat'"),
        ({"phases": {"a": PLAIN | {"train_only": "critik"}}}, "phases.a.train_only: 'critik' matches no"),
        ({"phases": {"a": {"loss": lambda model: 0}}}, r"phases.a.loss: .* must take \(model, batch\)"),
    ],
)
def test_mistakes_in_phases(arguments, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.Trainer(MODEL, **arguments)


CONFIG = """\
duration: 4 steps
model: gan.py:build
phases:
  critic:
    loss: gan.py:critic_loss
    optimizer: {name: adam, lr: 0.1, b1: 0.5}
    train_only: critic
    repeat: 2
  generator: {loss: gan.py:generator_loss, train_only: generator}
optimizer: {name: momentum, lr: 0.05, clip: 0.3}
predict: gan.py:fakes
data: {train: data.npz, eval: {val: data.npz}, batch_size: 8}
"""


@pytest.fixture
def gan_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports = "from tests.engine.test_phases import MODEL, critic_loss, fakes, generator_loss"
    (tmp_path / "gan.py").write_text(f"{imports}\nbuild = lambda: MODEL\n")
    (tmp_path / "gan.yaml").write_text(CONFIG)
    np.savez(tmp_path / "data.npz", **BATCH)


def test_phases_from_a_config_train_resume_evaluate_and_predict(gan_project, onward_cli):
    onward_cli("train", "gan.yaml", "--out", "whole")
    onward_cli("train", "gan.yaml", "duration=2", "--out", "halves")
    onward_cli("resume", "halves", "duration=4")
    assert fingerprint_of("halves") == fingerprint_of("whole")
    model = by_hand(4)[0]
    assert onward.load_weights("whole")["generator/w"] == near(model["generator"]["w"])
    metrics = json.loads(onward_cli("eval", "whole", "--json").out)
    assert metrics["val/generator/loss"] == near(generator_loss(model, BATCH).mean())
    onward_cli("predict", "whole", "data.npz", "--out", "fakes.npy")
    assert np.load("fakes.npy") == near(fakes(model, BATCH), abs=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("phases.critic.optimizer.name=adma", "command line: phases.critic.optimizer.name: Optax has no"),
        ("phases.critic.loss=gan.py:critic", "phases.critic.loss: "),
        ("phases.generator.optimizer=sgd", "gan.yaml, line 10: optimizer: each of the `phases`"),
        ("loss=gan.py:critic_loss", "loss: each of the `phases` has its own loss"),
        ("phases=null", "loss: required, but not given"),
    ],
)
def test_mistakes_in_a_config_of_phases(override, message, gan_project, onward_cli):
    assert message in onward_cli("train", "gan.yaml", override, code=2).err

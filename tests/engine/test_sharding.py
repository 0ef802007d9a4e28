"""One run on many simulated devices. The reference is the same run on one."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import onward
from onward.engine.mesh import Splits
from onward.engine.settings import Sharding
from tests.adapters.models import BUILDERS
from tests.support import (
    Examples,
    Net,
    blobs,
    classify,
    line_trainer,
    near,
    pretend_platform,
    weights_of,
    without_perf,
)

TENSOR = {"mesh": {"model": 2}, "rules": {"hidden/kernel": [None, "model"], "head/kernel": ["model"]}}


def masked(model, batch):
    logits = model(batch["x"])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    counts = batch["x"][:, 3] > 0.5  # Some devices get none.
    return onward.mean(errors, where=counts) + 0.1 * onward.mean(logits**2), {
        "right": logits.argmax(-1) == batch["y"]
    }


def trainer_on(devices, sharding="data", **options):
    optimizer = onward.optimizer("momentum", 0.05, clip=1.0)
    model = functools.partial(Net, width=16)
    return onward.Trainer(model, masked, optimizer, devices=devices, sharding=sharding, ema=0.5, **options)


def fit(trainer, duration=6, train=None, **options):
    sets = {"uneven": blobs(37, seed=1), "tiny": blobs(3, seed=2)}
    options |= {"log": {"every": 3}, "verbose": 0}
    return without_perf(
        trainer.fit(train or blobs(100), batch_size=16, duration=duration, eval=sets, **options)
    )


@functools.cache
def on_one_device(microbatches):
    trainer = trainer_on(1, microbatches=microbatches)
    return fit(trainer), weights_of(trainer), trainer.predict(blobs(19), batch_size=16)


def assert_agree(weights, expected):
    assert weights.keys() == expected.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def bytes_by_device(arrays):
    held = dict.fromkeys(jax.devices(), 0)
    for shard in (shard for array in arrays for shard in array.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.parametrize(
    ("devices", "sharding", "microbatches"),
    [
        pytest.param(2, "data", 1, marks=pytest.mark.slow),
        pytest.param(4, "data", 4, marks=pytest.mark.slow),
        pytest.param(8, "data", 1, marks=pytest.mark.slow),
        (8, "fsdp", 4),  # A microbatch has fewer rows than there are devices.
        pytest.param([1, 3, 5, 7], TENSOR, 1, marks=pytest.mark.slow),
        pytest.param(8, TENSOR | {"fsdp": True}, 4, marks=pytest.mark.slow),
        pytest.param(8, {"mesh": {"data": 2, "fsdp": 4}}, 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_layout_agrees_with_one_device_and_compiles_its_update_once(
    devices, sharding, microbatches, compilations
):
    history, weights, outputs = on_one_device(microbatches)
    compilations.clear()
    trainer = trainer_on(devices, sharding, microbatches=microbatches)
    assert fit(trainer) == [pytest.approx(row, rel=1e-4, nan_ok=True) for row in history]
    assert compilations.count("jit(_update)") == 1
    assert_agree(weights_of(trainer), weights)
    assert trainer.predict(blobs(19), batch_size=16) == near(outputs, rel=1e-4, abs=1e-5)
    used = {device.id for device in trainer.model.hidden.kernel[...].devices()}
    assert used == set(devices if isinstance(devices, list) else range(devices))


def test_each_device_gets_its_own_rows_and_draws_what_one_device_would():
    seen = []

    def loss(model, batch, key):
        jax.debug.inspect_array_sharding(batch["x"], callback=seen.append)
        return model["w"].sum() * batch["x"].sum(1), {"drawn": jax.random.uniform(key, (len(batch["x"]),))}

    one, many = (line_trainer(loss, devices=n).step(blobs(16), per_example=True)["drawn"] for n in (1, 8))
    assert np.array_equal(one, many) and len(set(one.tolist())) == 16
    assert seen[-1].shard_shape((16, 4)) == (2, 4)


@pytest.mark.real_compiler
@pytest.mark.slow
def test_with_fsdp_each_of_8_devices_holds_at_most_a_sixth_from_creation_to_restoring(tmp_path):
    built_whole = []

    def build(rngs):
        model = nnx.Sequential(
            nnx.Linear(4, 256, rngs=rngs), nnx.Linear(256, 256, rngs=rngs), nnx.Linear(256, 3, rngs=rngs)
        )
        built_whole.append(not isinstance(model.layers[1].kernel[...], jax.core.Tracer))
        return model

    def check(trainer):
        arrays = trainer._core.state.flatten().values()
        assert max(bytes_by_device(arrays)) <= sum(array.nbytes for array in arrays) / 6

    def make(**layout):
        return onward.Trainer(build, classify, onward.optimizer("adam", 0.01), ema=0.9, **layout)

    trainer = make(devices=8, sharding="fsdp")
    assert built_whole == [False]
    check(trainer)
    assert_agree(weights_of(trainer), weights_of(alone := make()))
    alone.step(blobs(16))
    alone.save(tmp_path / "saved")
    for change in (
        lambda: trainer.step(blobs(16)),
        trainer.reset_optimizer,
        lambda: trainer.restore(tmp_path / "saved"),
    ):
        change()
        check(trainer)
    assert all(
        np.array_equal(*pair)
        for pair in zip(weights_of(trainer).values(), weights_of(alone).values(), strict=True)
    )


@pytest.mark.slow
def test_rules_split_a_weight_with_its_moments_and_the_loss_can_name_the_mesh():
    def loss(model, batch):
        return classify(model, batch | {"x": jax.lax.with_sharding_constraint(batch["x"], P("data"))})

    rules = {"hidden/kernel": P(None, "model"), "*/kernel": ["model"]}
    sharding = {"mesh": {"model": 4}, "rules": rules}
    trainer = onward.Trainer(Net, loss, onward.optimizer("adam", 0.01), devices=8, sharding=sharding, ema=0.9)
    trainer.step(blobs(6))
    parts = {name: a.sharding.shard_shape(a.shape) for name, a in trainer._core.state.flatten().items()}
    assert [part for name, part in parts.items() if name.endswith("hidden/kernel")] == [(4, 2)] * 4
    assert [part for name, part in parts.items() if name.endswith("head/kernel")] == [(2, 3)] * 4
    assert parts["model/hidden/bias"] == (8,)


@pytest.mark.slow
def test_a_run_saved_on_one_layout_goes_on_with_another_from_the_next_example(tmp_path, capsys):
    whole, first, second = (Examples(blobs(100)) for _ in range(3))
    fit(reference := trainer_on(1), train=whole)
    fit(trainer_on(8, "fsdp"), duration=3, train=first, out=tmp_path)
    fit(trainer := trainer_on(4, TENSOR), train=second, out=tmp_path)
    assert (first.reads, second.reads) == (whole.reads[:48], whole.reads[48:])
    assert_agree(weights_of(trainer), weights_of(reference))
    assert "'8 x cpu' -> '4 x cpu, as {data: 2, model: 2}'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("library", BUILDERS)
def test_a_model_of_every_library_trains_split_and_comes_back(library, capsys):
    trainers = [
        onward.Trainer(
            loss=onward.losses.Classification(), optimizer=optax.sgd(0.1, 0.9), **BUILDERS[library], **layout
        )
        for layout in ({}, {"devices": 4, "sharding": "fsdp"})
    ]
    assert library == "keras" or not capsys.readouterr().err
    for trainer in trainers:
        trainer.step(blobs(16))
        trainer.model = trainer.model
        trainer.prune(0.5)
        trainer.step(blobs(16, seed=1))
    assert_agree(*map(weights_of, trainers))
    assert any(not array.is_fully_replicated for array in trainers[1]._core.state.weights().values())


@pytest.mark.parametrize("layout", [{"devices": 2}, {"devices": 2, "sharding": "fsdp"}], ids=str)
def test_training_invalidates_nothing_that_the_user_holds(layout):
    def loss(model, batch, context):
        return (batch["x"] @ (model["w"] - context["teacher"])) ** 2

    given, teacher = {"w": jnp.ones(4)}, {"teacher": jax.device_put(jnp.zeros(4), jax.devices()[5])}
    trainer = onward.Trainer(given, loss, optax.sgd(0.1), context=teacher, **layout)
    taken = trainer.model
    trainer.step(blobs(8))
    trainer.model = taken
    trainer.step(jax.device_put(blobs(7), jax.devices()[3]), context=teacher)  # 7 rows don't divide.
    assert given["w"].tolist() == taken["w"].tolist() == [1] * 4
    x = blobs(7)["x"]
    assert np.asarray(trainer.model["w"]) == near(1 - 0.1 * 2 * x.T @ x.sum(1) / 7, abs=1e-6)


class WithTable(linen.Module):
    table: object

    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(x * self.table)[:, :3]


def keeps_an_array_aside():
    return onward.linen(WithTable(jnp.arange(4.0)), init=lambda model: model(jnp.ones((1, 4))))


def needs_a_value(rngs):
    return nnx.Linear(4, int(jnp.sqrt(16.0)), rngs=rngs)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("build", [keeps_an_array_aside, needs_a_value])
def test_a_builder_that_cannot_be_traced_is_run_whole_with_a_notice(build, capsys):
    losses = [
        onward.Trainer(build, classify, optax.sgd(0.1), **layout).step(blobs(8))["loss"]
        for layout in ({}, {"devices": 2, "sharding": "fsdp"})
    ]
    assert float(losses[1]) == near(losses[0])
    assert capsys.readouterr().err.count("built in full on one device and then sharded") == 1


def test_all_devices_are_used_by_default_and_a_batch_that_does_not_divide_still_trains(capsys):
    with jax.default_device(None):
        trainer = line_trainer()
        trainer.fit(blobs(), batch_size=10, duration=2, verbose=0)
    assert len(trainer.model["w"].devices()) == 8
    warning = "A batch of 10 can't be split evenly across 8 devices. Use a batch size of 8 or 16."
    assert warning in capsys.readouterr().err


def test_divergence_is_explained_on_several_devices():
    data = blobs(16)
    data["x"][11, 0] = np.nan
    with pytest.raises(onward.NonFiniteError, match=r"'x' is NaN or infinite in these examples: 11\."):
        line_trainer(devices=4, sharding="fsdp").fit(
            data, batch_size=8, duration=4, workers={"count": 1, "kind": "thread"}, verbose=0
        )


@pytest.mark.uncached
def test_compiler_options_and_deterministic_reach_the_compiler(tmp_path):
    options = {"xla_dump_to": str(tmp_path)}
    # A constant of its own, or the executable might come from the cache.
    trainer = line_trainer(lambda model, batch: model["w"] * 0.31415, compiler_options=options)
    pretend_platform(trainer, "gpu").step(blobs(8))
    (dump,) = tmp_path.glob("*jit__update*debug_options")
    assert "xla_gpu_deterministic_ops: true" in dump.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 9}, "you asked for 9 devices, but this process has 8 x cpu. To simulate more"),
        ({"devices": [0, 8]}, "you asked for device 8"),
        ({"devices": [1, 1]}, "lists a device twice"),
        ({"devices": 0}, r"expected a number or a list such as \[0, 2\]"),
        ({"devices": "all"}, "expected a number or a list"),
        ({"sharding": "fdsp"}, "Did you mean 'fsdp'"),
        (
            {"devices": 8, "sharding": {"mesh": {"model": 3}}},
            "needs a multiple of 3 devices, but the run has 8",
        ),
        ({"devices": 8, "sharding": {"mesh": {"data": 2, "model": 2}}}, "needs 4 devices, but the run has 8"),
        ({"sharding": {"mesh": {"data": -1, "model": -1}}}, "At most one axis may have the size -1"),
        ({"sharding": {"mesh": {"model": 1}, "rules": {"*": ["modle"]}}}, "Did you mean 'model'"),
        ({"sharding": {"rules": {"*": ["data", "data"]}}}, "uses the axis 'data' twice"),
        ({"sharding": {"rules": {"*": "data"}}}, "one entry for each array axis"),
        ({"sharding": {"rules": {"hiden": ["data"]}}}, "matches no array. Did you mean 'hidden'"),
        (
            {"sharding": {"rules": {"hidden": [None, "data"]}}},
            r"hidden/bias, of shape \(8,\). The rule has 2",
        ),
        (
            {"sharding": {"rules": {"*": [], "head": ["data"]}}},
            "every array that 'head' matches is already covered by an earlier rule",
        ),
        (
            {"devices": 2, "sharding": {"rules": {"head/bias": ["data"]}}},
            "length 3 can't be split evenly across 2 devices",
        ),
        ({"compiler_options": {"xla_nope": 1}}, "No such compile option: 'xla_nope'"),
        (
            {"devices": 8},
            "batch_size: A batch of 100 can't be split evenly across 8 devices. "
            "Use a batch size of 96 or 104.",
        ),
    ],
    ids=str,
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.Trainer(Net, classify, optax.sgd(0.1), **options).fit(blobs(200), batch_size=100, duration=1)


def test_fsdp_splits_any_shape_that_can_be_split_and_never_one_that_cannot():
    rng = np.random.default_rng(0)
    for _ in range(300):
        mesh = {"data": int(rng.choice([2, 3, 8])), "model": 2}
        shape = (2 * int(rng.integers(1, 13)), *rng.integers(1, 25, rng.integers(0, 3)).tolist())
        rules = {"w": ["model"]} if rng.random() < 0.5 else {}
        splits = Splits(Sharding.parse({"fsdp": True, "mesh": mesh, "rules": rules}), mesh)
        split = splits.for_model({"w": np.empty(shape)}).of("0/mu/w", shape)
        parts = [math.prod(mesh[axis] for axis in axes) for axes in split]
        assert all(length % part == 0 for length, part in zip(shape, parts, strict=False))
        left = (shape[0] // 2 if rules else shape[0], *shape[1:])
        can_split = any(length % mesh["data"] == 0 for length in left)
        assert math.prod(parts) == (2 if rules else 1) * (mesh["data"] if can_split else 1)

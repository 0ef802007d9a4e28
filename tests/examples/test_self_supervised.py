import jax
import numpy as np
import pytest

import onward
from tests.examples import made_up
from tests.support import logged


def test_the_few_labels_are_balanced_and_no_part_overlaps(example, tmp_path):
    made_up.fashion_mnist(tmp_path / "data")
    load = example("self_supervised/data").fashion_mnist
    parts = [load(part, data_dir=tmp_path / "data")["x"] for part in ("train", "val", "test")]
    assert list(map(len, parts)) == [900, 100, 100] and len(np.unique(np.concatenate(parts), axis=0)) == 1100
    assert np.bincount(load("train", 0.1, tmp_path / "data")["y"]).tolist() == [9] * 10


@pytest.mark.slow
def test_the_rotation_label_is_the_turn_that_was_made(example):
    def oracle(images):  # It finds the corner that the mark was turned into.
        return 50.0 * images[:, [0, -1, -1, 0], [0, 0, -1, -1]]

    images = np.zeros((32, 28, 28), np.uint8)
    images[:, 0, 0] = 1
    loss = example("self_supervised/model").rotation_loss
    assert loss(oracle, {"x": images}, jax.random.key(0))[1]["accuracy"].all()
    assert not loss(lambda _: oracle(images), {"x": images}, jax.random.key(0))[1]["accuracy"].all()


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_probes_backbones_that_stay_as_they_were(run_example, tmp_path):
    made_up.fashion_mnist(tmp_path / "data")
    runs, table = run_example("self_supervised", "data.batch_size=10", "duration=60")
    assert logged(runs / "rotation")[-1]["val/accuracy"] > 0.6 and table.count("★") == 4
    learnt = {
        name: array for name, array in onward.load_weights(runs / "rotation").items() if "backbone" in name
    }
    for run in ("probes", "probes_1_percent"):
        pretrained, random = (
            onward.load_weights(runs / backbone / run) for backbone in ("pretrained", "random")
        )
        assert {np.array_equal(learnt[name], pretrained[name]) for name in learnt} == {True}
        assert {np.array_equal(learnt[name], random[name]) for name in learnt} == {False}
        # Heads that are trained together don't affect each other.
        np.testing.assert_allclose(*(each["heads/pixels/layers/1/kernel"] for each in (pretrained, random)))
        last = logged(runs / "pretrained" / run)[-1]
        assert last["test/layer2/top5"] >= last["test/layer2/top1"] > 0.8

import numpy as np
import pytest

from tests.examples import made_up
from tests.support import near


def test_the_frechet_distance_follows_its_formula(example):
    distance = example("gan/report").frechet_distance
    rows = np.random.default_rng(0).normal(size=(50, 4))
    rows -= rows.mean(0)
    assert distance(rows, rows + 3) == near(4 * 3**2)
    assert distance(rows, 3 * rows) == near((3 - 1) ** 2 * rows.var(0, ddof=1).sum())


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_trains_a_gan_and_judges_it(run_example, tmp_path):
    made_up.fashion_mnist(tmp_path / "data/fashion-mnist")
    _, table = run_example("gan", "model.width=8")
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    distances = {name.removeprefix("| "): float(distance) for name, distance, _ in rows}
    assert len(distances) == 8
    assert (
        distances["Training images"] < distances["The GAN after epoch 6"] < distances["The GAN after epoch 1"]
    )

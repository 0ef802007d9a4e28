"""Turns what the device holds into a step's details: pictures, and each layer's histograms and norms."""

from collections.abc import Mapping
from typing import Any

import jax

from onward.engine.learner import Learner
from onward.logs.details import Detail
from onward.utils.distributed import whole
from onward.utils.images import Images, to_png


def of_images(found: Mapping[str, Images], prefix: str = "") -> dict[str, Detail]:
    """In a group, every process takes part: a callback's picture may be of a weight that is split."""
    return {prefix + name: Detail.of_png(to_png(Images(whole(each.pixels)))) for name, each in found.items()}


def of_layers(learner: Learner, batch: Any) -> dict[str, Detail]:
    """The weights that the update for `batch` starts from, and its gradients before clipping."""
    details = {}
    for group, arrays in {"weights": learner.state["params"], "gradients": learner.gradients(batch)}.items():
        found = {name: learner.program.distribution(array) for name, array in arrays.items()}
        for name, each in jax.device_get(found).items():
            histogram = {key: value.tolist() for key, value in each._asdict().items()}
            details[f"{group}_norm/{name}"] = Detail("number", histogram.pop("norm"))
            if each.counts.any():
                details[f"{group}/{name}"] = Detail("histogram", histogram)
    return details

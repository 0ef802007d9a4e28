"""Turns what the device holds into a step's details: images, and each layer's histograms and norms."""

from collections.abc import Mapping

import jax

from onward.logs.details import Detail
from onward.train.core import TrainerCore
from onward.utils.distributed import whole
from onward.utils.images import Images, to_png
from onward.utils.trees import PyTree


def of_images(found: Mapping[str, Images], prefix: str = "") -> dict[str, Detail]:
    """In a group, every process takes part: a callback's image may be of a weight that is split."""
    return {prefix + name: Detail.of_png(to_png(Images(whole(each.pixels)))) for name, each in found.items()}


def of_layers(core: TrainerCore, batch: PyTree) -> dict[str, Detail]:
    """The weights that the update for `batch` starts from, and its gradients before clipping."""
    groups = {"weights": core.state.params, "gradients": core.compiled.gradients(*core.inputs(batch))}
    details = {}
    for group, arrays in groups.items():
        found = {name: core.compiled.histogram(array) for name, array in arrays.items()}
        for name, each in jax.device_get(found).items():
            histogram = {key: value.tolist() for key, value in each._asdict().items()}
            details[f"{group}_norm/{name}"] = Detail("number", histogram.pop("norm"))
            if each.counts.any():
                details[f"{group}/{name}"] = Detail("histogram", histogram)
    return details

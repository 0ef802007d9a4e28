"""What goes into an update and what comes out: the state, the controls and the report."""

import dataclasses
from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import Any, Self, TypedDict

import jax
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError
from onward.metrics import Tallies
from onward.optim.schedule_free import evaluation_weights, find_iterates
from onward.utils.images import Images
from onward.utils.trees import Arrays, as_raw, from_raw, is_key

MAX_STEPS = 2**31 - 1
MODEL = "model/"
MODEL_GROUPS = ("params", "frozen", "buffers")

# What became of an update. Zero is HALTED, so that a chunk's unused places count as nothing.
HALTED, APPLIED, SKIPPED, OVERFLOWED = range(4)


@dataclasses.dataclass(frozen=True)
class TrainState:
    """Every array that training carries from one update to the next.

    Each field is a flat dict, so that calling the update costs the same however the model is nested.

    Attributes:
        params: The weights that are trained, now or once `unfreeze` has come to them.
        frozen: The weights and buffers that stay as they are.
        buffers: The arrays that the model updates itself, such as BatchNorm's statistics.
        optimizer: The optimizer's moments and counts.
        ema: The moving average of `params`, or nothing.
        counters: `step` counts batches consumed. `skipped` and `streak` count the non-finite ones, in all
            and in a row. `halted` is set by the one that is too many, and turns every later update into
            nothing. `seed` is here too, and so are the loss scale in float16 and the EMA's total weight.
    """

    params: Arrays
    frozen: Arrays
    buffers: Arrays
    optimizer: Arrays
    ema: Arrays
    counters: Arrays

    @property
    def step(self) -> int:
        """Reading it waits for the device, like `seed`."""
        return int(self.counters["step"])

    @property
    def seed(self) -> int:
        return int(self.counters["seed"])

    def replace(self, **groups: Arrays) -> Self:
        return dataclasses.replace(self, **groups)

    def model_arrays(self) -> Arrays:
        """The model's weights and buffers by name."""
        return self.params | self.frozen | self.buffers

    def weights(self) -> Arrays:
        """The model's arrays as a file holds them, with random keys as their raw data."""
        return {name: as_raw(array) for name, array in self.model_arrays().items()}

    def averaged(self) -> Self:
        """The same state, with the moving average in place of the trained weights."""
        arrays = self.model_arrays()
        params = {name: mean.astype(arrays[name].dtype) for name, mean in self.ema.items()}
        frozen = {name: array for name, array in self.frozen.items() if name not in params}
        return self.replace(params=params, frozen=frozen)

    def with_frozen(self, names: Collection[str]) -> Self:
        """The same state, in which these weights and buffers count as frozen too."""
        params = {name: array for name, array in self.params.items() if name not in names}
        buffers = {name: array for name, array in self.buffers.items() if name not in names}
        held = {name: array for name, array in (self.params | self.buffers).items() if name in names}
        return self.replace(params=params, buffers=buffers, frozen=self.frozen | held)

    def for_evaluation(self) -> Self:
        """The state with the weights that training has arrived at.

        These are `params`, unless the optimizer is schedule-free. Its state is then left out, since it no
        longer belongs to the weights.
        """
        weights = evaluation_weights(self.params, self.optimizer)
        return self.replace(params=self.params | weights, optimizer={}) if weights else self

    def with_weights(self, params: Arrays) -> Self:
        """The state that is evaluated at `params`. A schedule-free optimizer's iterates move along."""
        old = evaluation_weights(self.params, self.optimizer)
        trained = dict(params)
        optimizer = dict(self.optimizer)
        for name, (z_name, _) in find_iterates(self.optimizer).items():
            z = optimizer[z_name]
            optimizer[z_name] = (params[name] + (z - old[name])).astype(z.dtype)
            trained[name] = params[name] + (self.params[name] - old[name])
        return self.replace(params=trained, optimizer=optimizer)

    def free(self) -> None:
        """Gives back the devices' memory. The counters, and the shapes of all arrays, can still be read."""
        for array in jax.tree.leaves(self.replace(counters={})):
            if not is_key(array):
                array.delete()

    def flatten(self) -> Arrays:
        """Every array under the name that it has in a checkpoint, with random keys as their raw data."""
        flat: Arrays = {}
        for group, arrays in sorted(vars(self).items()):
            flat |= {_saved_name(group, name): as_raw(array) for name, array in arrays.items()}
        return flat

    def unflatten(self, flat: Mapping[str, Any]) -> Self:
        """The inverse of `flatten`: a state of this structure that holds the arrays of `flat`."""
        groups = {}
        for group, arrays in vars(self).items():
            groups[group] = {name: from_raw(flat[_saved_name(group, name)], arrays[name]) for name in arrays}
        return self.replace(**groups)


# The order of a program's arguments can change its rounding, so released runs depend on this one.
jax.tree_util.register_dataclass(
    TrainState, data_fields=["buffers", "counters", "ema", "frozen", "optimizer", "params"], meta_fields=[]
)


def _saved_name(group: str, name: str) -> str:
    # Whether an array is trained is the trainer's choice, so a checkpoint doesn't record it.
    return MODEL + name if group in MODEL_GROUPS else f"{group}/{name}"


def initial_counters(seed: int) -> dict[str, Any]:
    zero = np.int32(0)
    return {"seed": np.uint32(seed), "step": zero, "skipped": zero, "streak": zero, "halted": np.False_}


class Controls(TypedDict):
    """What may differ from one update to the next without compiling again."""

    lr: jax.Array  # NaN leaves the learning rate to the schedule.
    lr_scale: jax.Array  # It multiplies the schedule's learning rate.
    loss_weight: jax.Array  # It multiplies the gradient.
    skips_allowed: jax.Array  # So many non-finite steps in a row are skipped, and the next one halts.


DEFAULT_CONTROLS = {"lr": np.nan, "lr_scale": 1.0, "loss_weight": 1.0, "skips_allowed": MAX_STEPS}


def as_control(name: str, value: ArrayLike) -> ArrayLike:
    """A control in the same type however it was given, so that one executable takes them all."""
    if np.ndim(value):
        repair = "To weight examples, return onward.mean(errors, where=weights) from the loss."
        raise UsageError(
            f"expected a single number, but got an array of shape {np.shape(value)}. {repair}", name
        )
    if isinstance(value, jax.Array):
        return value.astype(float)
    return np.asarray(value, np.int32 if name == "skips_allowed" else float)


class Report(TypedDict):
    """What an update tells the host, whenever the host cares to look."""

    metrics: Arrays
    tallies: Tallies
    examples: Arrays
    images: dict[str, Images]
    unreached: dict[str, None]  # The weights that get no gradient. Only its keys count, so it costs nothing.
    lr: jax.Array
    grad_norm: jax.Array
    outcome: jax.Array


class Purpose(IntEnum):
    """What a random key is for. The numbers are part of every saved run: changing one changes its draws."""

    BUILD = 0
    TRAIN = 1
    EVALUATE = 2
    TARGETED_DROPOUT = 3


def derive_key(seed: ArrayLike, purpose: Purpose, index: ArrayLike = 0) -> jax.Array:
    """A random key that depends on nothing but its arguments, so that a resumed run draws the same."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(purpose)), index)

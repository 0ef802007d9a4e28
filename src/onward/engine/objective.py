"""What training minimises: the user's loss on the weights that this step sees, plus the penalties."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from onward.engine.blueprint import Blueprint
from onward.engine.contract import Caller, Context, UserFunction
from onward.engine.gradients import Measurement
from onward.engine.settings import TrainerSettings
from onward.engine.state import State
from onward.errors import UsageError
from onward.metrics import Mean, Statistic, as_mean
from onward.utils.images import Images
from onward.utils.trees import Arrays, count_rows, squared_norm, widened

BARE_LOSS = "loss_without_penalties"


@dataclass(frozen=True)
class Objective:
    caller: Caller
    loss: UserFunction
    settings: TrainerSettings
    blueprint: Blueprint

    def measure(
        self, state: State, batch: Any, context: Context | None, key: jax.Array, dropped: Arrays | None
    ) -> Measurement:
        """`dropped` marks the weights that are zeroed in this update, and is None in evaluation."""
        params, rows = state["params"], count_rows(batch)
        seen = params | {name: jnp.where(mask, 0, params[name]) for name, mask in (dropped or {}).items()}
        returned = self.caller.call_loss(
            self.loss, {**state, "params": seen}, batch, context, key, training=dropped is not None
        )
        images = {
            n: value for n, value in returned.values.items() if isinstance(value, Images) and n != "loss"
        }
        values = {
            name: _as_metric(name, value) for name, value in returned.values.items() if name not in images
        }
        if penalties := self._penalties(params, returned.own_losses):
            if BARE_LOSS in values:
                raise UsageError(f"Onward logs {BARE_LOSS!r} itself. Rename that metric.", "loss")
            values[BARE_LOSS] = values["loss"]
            values["loss"] = values["loss"] + sum(penalties)
        means = {name: value for name, value in values.items() if isinstance(value, Mean)}
        examples = {name: own for name, mean in means.items() if (own := mean.by_example(rows)) is not None}
        tallies = values | {name: mean.tally(rows) for name, mean in means.items()}
        return Measurement(tallies, examples, images, returned.buffers)

    def _penalties(self, params: Arrays, own_losses: list[Any]) -> list[jax.Array]:
        penalties = [widened(loss).sum() for loss in own_losses] if self.settings.model_losses else []
        if self.settings.l2 and self.blueprint.penalised:
            squares = squared_norm([params[name] for name in self.blueprint.penalised])
            penalties.append(self.settings.l2.strength / 2 * squares)
        return penalties


def _as_metric(name: str, value: Any) -> Any:
    try:
        return value if isinstance(value, Statistic) and name != "loss" else as_mean(value)
    except UsageError as error:
        raise UsageError(f"as its {name!r}, {error.problem}", "loss") from None

"""Takes a model apart, and sorts its arrays by what training does to them."""

from typing import Any

import jax

from onward.adapters import adapt
from onward.engine.blueprint import draw_blueprint
from onward.engine.contract import Caller, UserFunction
from onward.engine.objective import Objective
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError, brief, listing
from onward.utils.trees import Arrays


def take_apart(
    model: Any, hand_state: Any, loss: UserFunction, settings: TrainerSettings
) -> tuple[Objective, dict[str, Arrays]]:
    """The objective, and the state's groups `params`, `frozen` and `buffers`."""
    adapter, params, buffers, anatomy = adapt(model)
    layout = None
    if hand_state is None and adapter.is_stateful and "state" in loss.wants:
        raise UsageError("the model has stateful layers. Pass their state too: state=trainer.state.", "state")
    if hand_state is not None:
        if "state" not in loss.wants:
            raise UsageError("there is one, but the loss has no `state` parameter. Add one.", "state")
        layout = adapter.state_layout(hand_state)
        if clashes := set(layout.names) & (params | buffers).keys():
            raise UsageError(f"the model also has arrays named {listing(clashes)}. Rename them.", "state")
        buffers = buffers | layout.name(hand_state)
    blueprint = draw_blueprint(settings, anatomy, params, buffers)
    target = str(getattr(loss.function, "target", "y"))  # A ready loss names it.
    caller = Caller(adapter, layout, blueprint.mode, settings.precision, target, frozenset(buffers))
    groups = {
        "params": {name: params[name] for name in blueprint.trained},
        "frozen": {name: array for name, array in (params | buffers).items() if name in blueprint.frozen},
        "buffers": {name: array for name, array in buffers.items() if name not in blueprint.frozen},
    }
    return Objective(caller, loss, settings, blueprint), groups


def check_trainable(model: Any, groups: dict[str, Arrays], settings: TrainerSettings, trains: bool) -> None:
    if not groups["params"] and groups["frozen"] and trains:
        key = "freeze" if settings.train_only is None else "train_only"
        raise UsageError("every weight is frozen. Leave some to train, or give no optimizer.", key)
    if not groups["params"] and not groups["frozen"] and (trains or jax.tree_util.all_leaves([model])):
        problem = f"{brief(model)} has no floating-point arrays to train."
        raise UsageError(f"{problem} Pass a Flax, Equinox or Keras model, or a pytree of arrays.", "model")

"""Finds and explains what is not finite."""

import jax
import numpy as np

from onward.data.feed import Feed
from onward.engine.learner import Learner
from onward.errors import NonFiniteError, listing
from onward.group import whole
from onward.trees import is_floating, named_leaves


class WeightCheck:
    """The update refuses a bad loss or gradient, but an optimizer can spoil a good one, as by 0 / 0.

    Looking for that at each step would cost a copy of the state, so it is looked for before each save.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._intended = set(learner.nonfinite_weights())  # Such as a mask of -inf.

    def __call__(self) -> None:
        if spoilt := [name for name in self._learner.nonfinite_weights() if name not in self._intended]:
            raise NonFiniteError(
                f"Training diverged by step {self._learner.step}. From finite gradients, the optimizer made "
                f"weights that are not finite: {listing(spoilt, 5)}.\n"
                "They were not saved. Lower the rate, raise the optimizer's eps, or keep weights in float32."
            )


def explain_divergence(learner: Learner, feed: Feed, skips_allowed: int) -> NonFiniteError:
    """Works out the halted update again, from the state that it left untouched."""
    step = learner.step
    feed.close()
    batch, identity, *_ = feed.batch(step)
    indices = identity["index"]
    bad = learner.diagnose(batch)
    tensors = bad["scalars"]
    if bad["gradients"]:
        tensors.append(f"the gradient of {listing(bad['gradients'], 5)}")
    elif bad["buffers"]:
        tensors.append(f"the new value of {listing(bad['buffers'], 5)}")
    after = f", after {skips_allowed} skipped steps in a row" if skips_allowed else ""
    lines = [f"Training diverged at step {step + 1}{after}. Not finite: {', and '.join(tensors)}."]
    for name, rows in jax.device_get(jax.tree.map(whole, named_leaves(batch))).items():
        if is_floating(rows) and (spoilt := ~np.isfinite(rows).reshape(len(indices), -1).all(1)).any():
            examples = listing(np.sort(indices[spoilt]), 20)
            lines.append(f"The field {name!r} is not finite in these examples: {examples}.")
    if len(lines) == 1 and tensors == ["the loss"]:
        lines.append("Check the labels: JAX answers an index that is out of range with NaN.")
    lines.append(f"The batch holds these examples: {listing(np.sort(indices), 256)}.")
    skipping = "raise nonfinite_limit" if skips_allowed else "set nonfinite to 'skip'"
    lines.append(f"The weights are those of step {step}. Mend the data, lower the rate, or {skipping}.")
    return NonFiniteError("\n".join(lines))

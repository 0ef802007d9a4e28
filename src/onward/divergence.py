"""Explains a step that was not finite."""

import numpy as np

from onward.data.feed import Feed
from onward.engine.learner import Learner
from onward.errors import NonFiniteError, listing
from onward.trees import is_floating, named_leaves


def explain_divergence(learner: Learner, feed: Feed, skips_allowed: int) -> NonFiniteError:
    """Works out the halted update again, from the state that it left untouched."""
    step = learner.step
    batch, indices = feed.batch(step), feed.order.indices(step)
    bad = learner.diagnose(batch)
    tensors = ["the loss"] if bad["loss"] else []
    if bad["gradient"]:
        tensors.append(f"the gradient of {listing(bad['gradient'], 5)}")
    elif bad["update"]:
        tensors.append(f"the optimizer's update to {listing(bad['update'], 5)}")
    after = f", after {skips_allowed} skipped steps in a row" if skips_allowed else ""
    lines = [f"Training diverged at step {step + 1}{after}. Not finite: {', and '.join(tensors)}."]
    for name, rows in named_leaves(batch).items():
        if is_floating(rows) and (spoilt := ~np.isfinite(rows).reshape(len(indices), -1).all(1)).any():
            examples = listing(np.sort(indices[spoilt]), 20)
            lines.append(f"The field {name!r} is not finite in these examples: {examples}.")
    lines.append(f"The batch holds these examples: {listing(np.sort(indices), 256)}.")
    skipping = "raise nonfinite_limit" if skips_allowed else "set nonfinite to 'skip'"
    lines.append(f"The weights are those of step {step}. Mend the data, lower the rate, or {skipping}.")
    return NonFiniteError("\n".join(lines))

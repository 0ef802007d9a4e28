"""What Onward raises. Each message says what is wrong, with the values, and how to repair it."""

import difflib
from collections.abc import Iterable


class OnwardError(Exception):
    """The base class of all errors that Onward raises.

    The message explains the failure in full, so the `onward` command prints it without a traceback.

    Attributes:
        exit_code: The exit code of the `onward` command: 2 for a `UsageError`, and 1 for any other error.

    Examples:
        >>> import onward
        >>> try:
        ...     onward.optimizer("adam", lr=-1)
        ... except onward.OnwardError as error:
        ...     print(error)
        optimizer.lr: expected a number, 0 or more, but got -1.
    """

    exit_code = 1


class UsageError(OnwardError, ValueError):
    """Raised for an invalid argument, config or dataset. It is also a `ValueError`.

    Args:
        problem: What is wrong, and how to fix it.
        key: The dotted name of the setting that is at fault, such as `optimizer.lr`. The message starts with
            this name. If the setting came from a config file, Onward uses the name to report the file and
            line.

    Examples:
        >>> import onward
        >>> error = onward.UsageError("expected a number.", key="optimizer.lr")
        >>> print(error)
        optimizer.lr: expected a number.
        >>> error.key, error.problem
        ('optimizer.lr', 'expected a number.')
    """

    exit_code = 2

    def __init__(self, problem: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.problem = problem
        self.key = key


class CheckpointError(OnwardError):
    """Raised when a checkpoint is damaged, or when a run's files could not be written.

    Examples:
        >>> import onward
        >>> def best_or_latest_weights(run):
        ...     try:
        ...         return onward.load_weights(run, "best")
        ...     except onward.CheckpointError:
        ...         return onward.load_weights(run, "latest")
    """


class NonFiniteError(OnwardError):
    """Raised when the loss or a gradient becomes NaN or infinite during training.

    The update that failed is not applied, so the trainer still has the weights from before that step.

    Examples:
        >>> import numpy as np, onward
        >>> def loss(model, batch):
        ...     return model["w"] * batch["x"]
        >>> trainer = onward.Trainer({"w": np.ones(1)}, loss, onward.optimizer("sgd"))
        >>> try:
        ...     trainer.fit({"x": np.array([np.nan])}, batch_size=1, duration=1, verbose=0)
        ... except onward.NonFiniteError:
        ...     print(trainer.model["w"])
        [1.]
    """


class Interrupted(SystemExit):
    """A signal or the time limit ended `fit`. Uncaught, it ends the program with the right exit code."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code
        self.reason = reason


def nearest(name: object, choices: Iterable[str]) -> str | None:
    """Returns the choice that `name` is most likely a misspelling of, or None if none is near."""
    matches = difflib.get_close_matches(str(name).lower(), list(choices), n=1, cutoff=0.65)
    return matches[0] if matches else None


def suggest(name: object, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, or lists them when none is near."""
    choices = list(choices)
    if not choices:
        return "Remove it."
    match = nearest(name, choices)
    if match:
        return f"Did you mean {match!r}?"
    return f"Choose from: {listing(choices, limit=20)}."


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Lists up to `limit` items for a message, as in `a, b, c and 4 more`."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def sizes_near(size: int, parts: int) -> str:
    """Names the nearest positive multiples of `parts` on either side of `size`, as in `96 or 104`."""
    below = size - size % parts
    return " or ".join(str(each) for each in (below, below + parts) if each)


def brief(value: object, limit: int = 60) -> str:
    """Returns the `repr` of `value` on one line of at most `limit` characters."""
    text = " ".join(repr(value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."

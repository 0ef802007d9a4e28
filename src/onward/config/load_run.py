"""Rebuilds a trained run inside the user's own process, and leaves that process as it was."""

import contextlib
import os
import weakref
from collections.abc import Iterator

import jax

from onward.config import trained
from onward.config.experiment import Experiment
from onward.config.imports import resolve
from onward.config.jobs import Job
from onward.config.private_modules import PrivateModules
from onward.config.values import references
from onward.logs.display import Display
from onward.trainer import Trainer
from onward.utils.seeding import borrowed_globals, seed_globals


def load_run(path: str | os.PathLike[str], checkpoint: str | int = "latest") -> Trainer:
    """Loads a run that was trained from a config, to predict or evaluate with it in Python.

    This is Onward's counterpart to Keras's `load_model`. It imports the run's code, so load only runs that
    you trust. It doesn't need the training data.

    Args:
        path: The run folder, or the URL of its mirror.
        checkpoint: Which checkpoint to load: `"latest"`, `"best"` or a step number.

    Returns:
        A trainer with the run's model, weights, loss and `preprocess` function, and with no optimizer. It
        reads tables and images in the same way as the training data. Its `predict` method uses the config's
        `predict` function by default.

    Raises:
        UsageError: There is no such run or checkpoint, or the run was started from Python. Such a run has no
            config to build the model from, so build a `Trainer` yourself and call its `restore` method.
        CheckpointError: The checkpoint is damaged.

    Examples:
        >>> import onward
        >>> def classify_customers(frame):
        ...     trainer = onward.load_run("runs/churn", checkpoint="best")
        ...     return trainer.classify(frame)
    """
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(trained.opened(os.fspath(path), [], str(checkpoint), devices=None))
        modules = PrivateModules(run.job.sources.import_folders)
        with modules.importable(), _as_a_guest(run.job):
            trainer = run.trainer
            trainer._default_predict = Experiment(run.job).predict_function()
        trainer._spec = run.spec
        # The code of a mirror lies in a temporary folder, which a later import may still need.
        weakref.finalize(modules, stack.pop_all().close)
    return trainer


@contextlib.contextmanager
def _as_a_guest(job: Job) -> Iterator[None]:
    """Imports the code as `Job.active` does, but tunes nothing, and puts the random generators back."""
    seed = job.config.seed
    options = dict(jax.config.values)
    try:
        with borrowed_globals(seed, "load_run", 0), job.draft.blaming(("preprocess",)):
            for key, reference in references(job.config.resolved()):
                if not key.startswith(trained.NOT_FOR_PREDICTING):
                    seed_globals(seed)
                    resolve(reference, key)
            yield
    finally:
        _restore_jax_options(options)


def _restore_jax_options(options: dict[str, object]) -> None:
    changed = {name: jax.config.values[name] for name in options if jax.config.values[name] != options[name]}
    for name, value in changed.items():
        jax.config.update(name, options[name])
        Display(verbose=0).warn(
            f"The run's code sets {name}, but load_run leaves JAX's settings as they were. To get the run's "
            f"own results, call jax.config.update({name!r}, {value!r}) first."
        )

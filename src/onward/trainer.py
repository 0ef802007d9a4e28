"""The public object."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import optax

from onward.data.collate import split_ids
from onward.data.intake import Intake
from onward.data.settings import Loading
from onward.engine.learner import Learner
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError, brief
from onward.logs.display import make_display
from onward.metrics import Statistic
from onward.optim.optimizers import Optimizer, as_optimizer
from onward.optim.schedules import check_rate
from onward.optim.settings import Pruning
from onward.optim.sparsity import choose_kernels, prune
from onward.runs.destination import Destination
from onward.runs.memory import MemorySession
from onward.train.callbacks import Callback, RunView
from onward.train.fitting import Fitting
from onward.train.inference import Inference, beside
from onward.train.plan import Plan
from onward.train.saving import restore, save
from onward.train.settings import FitSettings
from onward.warm_start.match import LoadReport, match_weights
from onward.warm_start.settings import WarmStart
from onward.warm_start.sources import reading_of

Patterns = str | Sequence[str]


class Trainer(Inference):
    """Trains a model on a loss: one `step` at a time in your own loop, or a whole run with `fit`.

    >>> import numpy as np, onward
    >>> def loss(model, batch):
    ...     return (batch["x"] @ model["w"] - batch["y"]) ** 2
    >>> data = {"x": np.eye(2), "y": np.array([3.0, -1.0])}
    >>> trainer = Trainer({"w": np.zeros(2)}, loss, onward.optimizer("sgd", lr=0.5))
    >>> history = trainer.fit(data, batch_size=2, duration="30 epochs", verbose=0)
    >>> [round(w, 3) for w in trainer.model["w"].tolist()]
    [3.0, -1.0]

    Args:
        model: A Flax NNX, Equinox or Keras model, `onward.linen(...)`, or a pytree of arrays. It is copied
            and never changed. Or a function that builds one, and may name `rngs` or `key`.
        loss: A function of `(model, batch)`, which may also name `key`, `step`, `training`, `ema`,
            `context` and `state`. It returns a value, or a value and a dict of metrics.
        optimizer: From `onward.optimizer`, or any Optax optimizer. Without one, a trainer still evaluates
            and predicts.
        seed: Decides the data's order and every random draw.
        freeze: Patterns for the arrays that stay as they are, such as `["encoder*"]`.
        train_only: The reverse: everything else is frozen.
        freeze_batchnorm: Every BatchNorm uses its running statistics, and leaves them alone.
        l2: λ in the penalty ½λΣw², which skips biases and norm scales.
        model_losses: Whether the model's own regularisation losses count.
        ema: The decay of a moving average of the weights.
        microbatches: Works through each batch in this many equal parts, and makes one update.
        recompute: Patterns for the submodules whose activations are recomputed, not stored.
        precision: What to compute in: `"float32"`, `"bfloat16"` or `"float16"`.
        targeted_dropout: `True`, or such as `{"gamma": 0.75, "alpha": 0.66, "exclude": "head"}`.
        sharding: `"data"` copies the state to every device, and `"fsdp"` splits it. Or a `mesh` and
            `rules`, such as `{"mesh": {"model": 4}, "rules": {"*/up/kernel": [None, "model"]}}`.
        devices: How many to use, or which. Defaults to all.
        deterministic: Has a GPU use only kernels that repeat bit for bit.
        compiler_options: XLA's options, for this trainer's programs.
        state: Buffers that the loss takes as `state`, and returns as its third result.
        context: Arrays or a second model that the loss takes as `context`. Not trained, and not saved.
        preprocess: A function of an `example`, or of a `batch`, for all data but the ready batches of `step`.
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        optimizer: Optimizer | optax.GradientTransformation | None = None,
        *,
        seed: int = 0,
        freeze: Patterns = (),
        train_only: Patterns | None = None,
        freeze_batchnorm: bool = False,
        l2: float | Mapping[str, Any] | None = None,
        model_losses: bool = True,
        ema: float | None = None,
        microbatches: int = 1,
        recompute: Patterns = (),
        precision: str | Mapping[str, Any] = "float32",
        targeted_dropout: bool | Mapping[str, Any] | None = None,
        sharding: str | Mapping[str, Any] = "data",
        devices: int | Sequence[Any] | None = None,
        deterministic: bool = False,
        compiler_options: Mapping[str, Any] | None = None,
        state: Any = None,
        context: Any = None,
        preprocess: Callable[..., Any] | None = None,
    ) -> None:
        arguments = locals() | {"compiler_options": dict(compiler_options or {})}
        settings = TrainerSettings.parse({name: arguments[name] for name in TrainerSettings.model_fields})
        optimizer = None if optimizer is None else as_optimizer(optimizer)
        super().__init__(
            Learner(model, loss, optimizer, settings, state, context, devices), Intake(preprocess)
        )
        self._group = self._learner.placement.group
        for note in self._learner.notes:
            make_display(0, self._group.is_leader).warn(note)
        self._usual_controls = self._learner.controls()
        self._memory = MemorySession()
        self._fitting = False

    @property
    def model(self) -> Any:
        """A native model in evaluation mode, with a copy of the current weights.

        Assigning a model of the same structure takes over its weights, and keeps the optimizer's state.
        """
        return self._learner.model()

    @model.setter
    def model(self, model: Any) -> None:
        self._changeable().assign(model)

    @property
    def steps_done(self) -> int:
        """Batches consumed, skipped ones included."""
        return self._learner.step

    @property
    def steps_skipped(self) -> int:
        """Steps that changed nothing because their loss or gradient was not finite."""
        return self._learner.skipped_steps

    def step(
        self,
        batch: Any,
        *,
        lr: float | jax.Array | None = None,
        loss_weight: float | jax.Array | None = None,
        context: Any = None,
        per_example: bool = False,
    ) -> dict[str, jax.Array]:
        """Makes one update, and returns the loss and metrics from before it, without waiting for them.

        A step whose loss or gradient is not finite changes no weight, and returns NaN as its loss.

        Args:
            batch: Any nest of arrays.
            lr: The learning rate for this step alone.
            loss_weight: Multiplies the loss's gradient for this step alone. The loss returned is unweighted.
            context: Replaces the trainer's context for this step alone.
            per_example: Returns each example's own values in place of the means, beside the batch's `id`.
        """
        learner, controls = self._changeable(), self._usual_controls
        optimizer = self._optimizer()
        if lr is not None:
            optimizer.check_rate_can_change()
            lr = lr if isinstance(lr, jax.Array) else check_rate(lr, "lr")
        if lr is not None or loss_weight is not None:
            controls = learner.controls(lr, 1.0 if loss_weight is None else loss_weight)
        if context is not None and "context" not in learner.program.objective.loss.wants:
            raise UsageError("it is given, but the loss has no `context` parameter. Add one.", "context")
        batch, ids = split_ids(batch)
        report = learner.update(batch, controls, learner.context_of(context))
        if per_example:
            return beside(ids, report["examples"])
        for name, tally in report["tallies"].items():
            if isinstance(tally, Statistic):
                report["metrics"] |= tally.finished(name)
        return report["metrics"]

    def reset_optimizer(self) -> None:
        """Returns the optimizer's moments and counts to their initial values. `steps_done` goes on."""
        self._changeable().reset_optimizer()

    def warm_start(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        *,
        rename: Mapping[str, str] | None = None,
        skip: Patterns = (),
        layout: Literal["jax", "torch"] = "jax",
        checkpoint: str | int = "latest",
        ema: bool = False,
        verbose: int = 1,
    ) -> LoadReport:
        """Takes over the weights whose names match, and resets the optimizer and the moving average.

        Args:
            source: A run folder, a safetensors file, `hf://owner/model/file`, or arrays by name.
            rename: Rules for the source's names, applied in order: `{"backbone": "encoder"}`.
            skip: Patterns for the model's arrays that stay as they are, such as a new head.
            layout: `"torch"` translates PyTorch's names and transposes its kernels.
            checkpoint: Which of a run's: `"latest"`, `"best"` or a step.
            ema: Takes a run's moving average.
            verbose: 1 prints the report.

        Returns:
            The names that were `loaded`, `missing` from the source, `skipped`, and `unused` by the model.
        """
        learner, arguments = self._changeable(), locals()
        settings = WarmStart.parse({name: arguments[name] for name in WarmStart.model_fields}, "warm_start")
        weights, report = match_weights(settings, learner.weights())
        learner.replace_weights(weights)
        if not self._intake.is_settled:
            self._intake.load(reading_of(settings))
        make_display(verbose, self._group.is_leader).say(str(report))
        return report

    def prune(
        self,
        fraction: float,
        *,
        by: Literal["weight", "unit"] = "weight",
        match: Patterns = "*",
        exclude: Patterns = (),
    ) -> list[str]:
        """Zeroes the least `fraction` of each unit's weights, or of each kernel's units, once.

        It resets the optimizer and the moving average, and returns the names of the kernels that it pruned.
        """
        learner = self._changeable()
        choice = Pruning.parse({"fraction": fraction, "by": by, "match": match, "exclude": exclude})
        kernels, weights = (
            choose_kernels(choice, learner.program.objective.blueprint.kernels, ""),
            learner.weights(),
        )
        learner.replace_weights(
            {name: prune(weights[name], axes, choice.fraction, by) for name, axes in kernels.items()}
        )
        return list(kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole state to the folder `path`. An earlier save there is replaced in one step."""
        save(self._learner, self._intake, path)

    def restore(self, path: str | os.PathLike[str], checkpoint: str | int = "latest") -> None:
        """Takes over the weights, optimizer state, step and seed that were saved.

        Args:
            path: A folder that `save` wrote, or a run folder.
            checkpoint: Which of a run's: `"latest"`, `"best"` or a step.
        """
        restore(self._changeable(), self._intake, path, checkpoint)

    def fit(
        self,
        train: Any,
        *,
        batch_size: int,
        duration: str | int,
        eval: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | Destination | None = None,
        transform: Callable[..., Any] | None = None,
        buckets: int | Sequence[int] | None = None,
        ragged: Patterns = (),
        workers: int | Mapping[str, Any] = 0,
        callbacks: Sequence[Callback | Callable[[RunView], Mapping[str, Any] | None]] = (),
        log: Mapping[str, Any] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        early_stopping: str | Mapping[str, Any] | None = None,
        nonfinite: Literal["stop", "skip"] | None = None,
        nonfinite_limit: int | None = None,
        time_limit: str | None = None,
        updates_per_dispatch: int | None = None,
        fresh: bool = False,
        accept_changes: bool = False,
        verbose: int = 1,
    ) -> list[dict[str, float]]:
        """Trains until `duration` is reached, going on from the latest checkpoint in `out` if there is one.

        The settings from `log` to `updates_per_dispatch` are a config file's, listed in `docs/settings.md`.

        Args:
            train: A dict of arrays, a path, anything whose items are examples, or a stream of them.
            batch_size: Examples per update. An epoch is `len(train) // batch_size` updates.
            duration: The run's total, such as `"10 epochs"` or `"5000 steps"`. Not an amount to add.
            eval: Data sets by name, evaluated each epoch and at the end. See also `EvalSet`.
            out: The run folder. Without it, nothing is written.
            transform: Augments the training data: `transform(example, rng)` or `transform(batch, rng)`.
            buckets: How many widths ragged fields are padded to, or the widths.
            ragged: Fields to pad and mask, even if the first batch is even.
            workers: Processes that read ahead, or such as `{"count": 4, "kind": "thread", "ahead": 8}`.
            callbacks: Functions of a `RunView`, called each epoch. `Callback` gives one its own period.
            log: Such as `{"every": "50 steps", "tensorboard": False}`.
            checkpoint: Such as `{"every": "10 minutes", "keep": 3, "best": "val/accuracy"}`.
            early_stopping: Such as `{"metric": "val/loss", "patience": 5, "min_gain": 0.001}`.
            nonfinite: `"stop"`, the default, or `"skip"`.
            nonfinite_limit: How many steps in a row may be skipped.
            time_limit: Such as `"4 hours"`.
            updates_per_dispatch: The most updates in one call to the device, in place of the rule's choice.
            fresh: Deletes the run in `out`, and starts over.
            accept_changes: Goes on even with changed settings that affect the weights, and records them.
            verbose: 0 shows warnings only, 1 progress, and 2 every logged row and save.

        Returns:
            The history: one dict for each step at which anything was logged, from the start of the run.

        Raises:
            NonFiniteError: Training diverged.
            KeyboardInterrupt: Ctrl-C was pressed.
            SystemExit: SIGTERM arrived (143), or the time limit (75). In every case the state is saved first.
        """
        learner = self._changeable()
        self._optimizer()
        given = {
            "log": log,
            "checkpoint": checkpoint,
            "early_stopping": early_stopping,
            "nonfinite": nonfinite,
            "nonfinite_limit": nonfinite_limit,
            "time_limit": time_limit,
            "updates_per_dispatch": updates_per_dispatch,
        }
        settings = FitSettings.parse(
            {"duration": duration} | {k: v for k, v in given.items() if v is not None}
        )
        if verbose not in (0, 1, 2):
            raise UsageError(f"expected 0, 1 or 2, but got {brief(verbose)}.", "verbose")
        for key, value in {
            "checkpoint": checkpoint,
            **{f"log.{name}": True for name in settings.log.needing_a_folder()},
            "fresh": fresh,
            "accept_changes": accept_changes,
        }.items():
            if value and out is None:
                raise UsageError("it needs a run folder. Pass out='runs/first', say.", key)
        loading = Loading.parse(
            {"batch_size": batch_size, "buckets": buckets, "ragged": ragged, "workers": workers}
        )
        plan = Plan(
            self._intake.open_training(train),
            loading,
            transform,
            {} if eval is None else eval,
            callbacks,
            settings,
        )
        destination = (
            out if out is None or isinstance(out, Destination) else Destination(Path(out).expanduser())
        )
        self._fitting = True
        try:
            display = make_display(verbose, self._group.is_leader)
            return Fitting(learner, self._intake, plan, destination, self._memory, display).run(
                fresh, accept_changes
            )
        finally:
            self._fitting = False

    def _changeable(self) -> Learner:
        if self._fitting:
            raise UsageError(
                "A trainer can't be changed during its own fit. Use Trainer.step in a loop instead."
            )
        return self._learner

    def _optimizer(self) -> Optimizer:
        if self._learner.program.optimizer is None:
            raise UsageError("This trainer has no optimizer. Build it with onward.optimizer('adam'), say.")
        return self._learner.program.optimizer

"""The public object."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import optax

from onward.checkpoint.checkpointer import Checkpoint
from onward.data.collate import split_ids
from onward.data.load import open_source
from onward.data.loader import TrainingData
from onward.data.pipeline import Stage
from onward.data.schema import Schema
from onward.data.settings import Loading
from onward.data.sources import Source
from onward.data.streams import Stream
from onward.engine.initialization import split_state
from onward.engine.model import split_model
from onward.engine.settings import TrainerSettings
from onward.engine.state import MODEL_GROUPS
from onward.errors import UsageError, brief, listing
from onward.logs.display import Display, make_display
from onward.metrics import Statistic
from onward.optim.optimizers import Optimizer, as_optimizer
from onward.optim.schedules import check_rate
from onward.optim.settings import Pruning
from onward.optim.sparsity import choose_kernels, prune
from onward.runs.changes import shared_by_all_processes
from onward.runs.claim import Claim
from onward.runs.folder import RunFolder, is_checkpoint
from onward.runs.folder_run import FolderRun
from onward.runs.locate import checkpoint_at
from onward.runs.project import Destination, Project
from onward.runs.run import MemoryRun, Run
from onward.train import loop
from onward.train.callbacks import Callback, RunView
from onward.train.checks import check_plan
from onward.train.core import TrainerCore
from onward.train.description import describe_run, describe_settings
from onward.train.inference import Inference, example_table, place_context
from onward.train.plan import Plan
from onward.train.settings import FitSettings, RunSettings
from onward.train.signals import make_signals
from onward.utils.trees import Arrays, PyTree
from onward.warm_start.match import LoadReport, match_weights
from onward.warm_start.settings import WarmStart
from onward.warm_start.sources import reading_of

Patterns = str | Sequence[str]


class Trainer(Inference):
    """Trains a model on a loss: a whole run with `fit`, or one `step` at a time in your own loop.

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
            and never changed. It may also be a function that builds one, which may ask for `rngs` or `key`.
        loss: A function of `(model, batch)`, which may also ask for `key`, `step`, `training`, `ema`,
            `context` and `state`. It returns a value, or a value and a dict of metrics.
        optimizer: The result of `onward.optimizer`, or any Optax optimizer. Without one, a trainer still
            evaluates and predicts.
        seed: Decides the order of the data and every random draw.
        freeze: Patterns for the arrays that stay as they are, such as `["encoder*"]`.
        train_only: Patterns for the arrays to train. Everything else is frozen.
        freeze_batchnorm: Whether every BatchNorm uses its running statistics, and leaves them alone.
        l2: λ in the L2 penalty ½λΣw², which skips biases and norm scales.
        model_losses: Whether the model's own regularisation losses count.
        ema: The decay of an exponential moving average (EMA) of the weights, such as 0.999.
        microbatches: Gradient accumulation. Each batch is worked through in this many equal parts.
        recompute: Gradient checkpointing. Patterns for the submodules whose activations are recomputed.
        precision: Mixed precision. The type to compute in: `"float32"`, `"bfloat16"` or `"float16"`.
        targeted_dropout: `True`, or settings such as `{"gamma": 0.75, "alpha": 0.66, "exclude": "head"}`.
        sharding: `"data"` copies the state to every device, and `"fsdp"` splits it. Or give a `mesh` and
            `rules`, such as `{"mesh": {"model": 4}, "rules": {"*/up/kernel": [None, "model"]}}`.
        devices: How many devices to use, or which. The default is all.
        deterministic: Whether a GPU uses only kernels that repeat bit for bit.
        compiler_options: XLA's options, for this trainer's programs.
        cpu_rewrites: `False` turns off Onward's speed-ups for the CPU, and runs JAX's own operations.
        state: Buffers that the loss takes as `state`, and returns as its third result.
        context: Arrays or a second model that the loss takes as `context`. It is neither trained nor saved.
        preprocess: A function of an `example` or of a `batch`. It is applied to all data, except the ready
            batches of `step`.

    Raises:
        UsageError: A setting is invalid, a pattern matches nothing, or the model has nothing to train.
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
        cpu_rewrites: bool = True,
        state: PyTree = None,
        context: PyTree = None,
        preprocess: Callable[..., Any] | None = None,
    ) -> None:
        arguments = locals() | {"compiler_options": dict(compiler_options or {})}
        settings = TrainerSettings.parse({name: arguments[name] for name in TrainerSettings.model_fields})
        optimizer = None if optimizer is None else as_optimizer(optimizer)
        super().__init__(TrainerCore(model, loss, optimizer, settings, state, context, devices, preprocess))
        self._group = self._core.placement.group
        self._project: Project | None = None  # The config that it was built from, which its run then keeps.
        self._memory_run = MemoryRun(self._core.make_checkpointer())
        self._stream: Stream | None = None
        self._is_fitting = False

    @property
    def model(self) -> Any:
        """A model of your own library in evaluation mode, with a copy of the current weights.

        Assigning a model of the same structure takes over its weights, and keeps the optimizer's state.

        Raises:
            UsageError: The assigned model has other arrays.
        """
        return self._copy_model(ema=False)

    @model.setter
    def model(self, model: Any) -> None:
        core = self._changeable()
        objective = core.train_step.objective
        hand_state = None
        if objective.model.hand_state:
            model, hand_state = split_state(model)
        if hand_state is None:
            hand_state = self.state
        model_def, groups = split_model(
            model, hand_state, objective.settings, "state" in objective.loss.wants
        )
        groups = core.placement.own(groups)
        _check_same_arrays(vars(core.state), groups)
        if model_def != objective.model:
            objective = dataclasses.replace(objective, model=model_def)
            core.train_step = dataclasses.replace(core.train_step, objective=objective)
        core.state = core.state.replace(**groups)
        core.reset(ema=core.step == 0)  # Before the first step, nothing has been averaged yet.

    @property
    def steps_done(self) -> int:
        """The number of batches consumed, skipped ones included."""
        return self._core.step

    @property
    def steps_skipped(self) -> int:
        """The number of steps that changed nothing, because their loss or gradient was not finite."""
        return int(self._core.state.counters["skipped"])

    def fit(
        self,
        train: object,
        *,
        batch_size: int,
        duration: str | int,
        eval: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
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
        """Trains until `duration` is reached. If `out` holds a checkpoint, training resumes from there.

        >>> import numpy as np, onward
        >>> trainer = Trainer(np.zeros(()), lambda w, y: (w - y) ** 2, onward.optimizer("sgd", 0.5))
        >>> history = trainer.fit(np.ones(8), batch_size=4, duration=2, eval={"val": np.ones(2)}, verbose=0)
        >>> history[-1]["step"], history[-1]["val/loss"]
        (2, 0.0)

        Args:
            train: A dict of arrays, a path, a dataset whose items are examples, or a stream of examples.
            batch_size: Examples per update. An epoch is `len(train) // batch_size` updates.
            duration: The run's total length, such as `"10 epochs"` or `"5000 steps"`. It is not an amount
                to add to what has been trained.
            eval: Datasets by name, which are evaluated each epoch and at the end. See also `EvalSet`.
            out: The run folder, for checkpoints and logs. Without it, nothing is written.
            transform: Augments the training data: `transform(example, rng)` or `transform(batch, rng)`.
            buckets: How many widths ragged fields are padded to, or a list of the widths.
            ragged: Fields to pad and mask, even if their lengths in the first batch are equal.
            workers: How many processes load data, or such as `{"count": 4, "kind": "thread", "ahead": 8}`.
            callbacks: Functions of a `RunView`, called each epoch. `Callback` gives one its own period.
            log: What to log, such as `{"every": "50 steps", "tensorboard": False}`.
            checkpoint: What to save, such as `{"every": "10 minutes", "keep": 3, "best": "val/accuracy"}`.
            early_stopping: When to stop, such as `{"metric": "val/loss", "patience": 5, "min_gain": 0.001}`.
            nonfinite: Whether a NaN loss or gradient makes the run `"stop"`, the default, or `"skip"` a step.
            nonfinite_limit: How many steps in a row may be skipped.
            time_limit: Saves and exits after this long, such as `"4 hours"`.
            updates_per_dispatch: The most updates in one call to the device, in place of Onward's choice.
            fresh: Whether to delete the run in `out`, and start over.
            accept_changes: Whether to resume even though settings that affect the weights have changed.
            verbose: 0 shows only warnings, 1 shows progress, and 2 shows every logged row and save.

        Returns:
            The history: one dict for each step at which anything was logged, from the start of the run.

        Raises:
            UsageError: An argument or the data is invalid, or the run in `out` has other settings.
            CheckpointError: The run's files can't be written, or all its checkpoints are damaged.
            NonFiniteError: Training diverged. The last good state is saved first.
            KeyboardInterrupt: Ctrl-C was pressed. The state is saved first.
            SystemExit: SIGTERM arrived (code 143), or the time limit (75). The state is saved first.
        """
        arguments = dict(locals())
        core = self._changeable()
        self._optimizer()
        given = {name: arguments[name] for name in FitSettings.model_fields if arguments[name] is not None}
        settings = FitSettings.parse(given | {"duration": duration})
        if verbose not in (0, 1, 2):
            raise UsageError(f"expected 0, 1 or 2, but got {brief(verbose)}.", "verbose")
        needing_a_folder = ["checkpoint"] if checkpoint else []
        needing_a_folder += [f"log.{name}" for name in settings.log.needing_a_folder()]
        needing_a_folder += [name for name in ("fresh", "accept_changes") if arguments[name]]
        if needing_a_folder and out is None:
            raise UsageError("it needs a run folder. Pass out='runs/first', say.", needing_a_folder[0])
        loading = Loading.parse({name: arguments[name] for name in Loading.model_fields})
        stages = core.stages + Stage.of(transform=transform)
        data = TrainingData(self._open_training_data(train), loading, stages, core.state.seed)
        plan = Plan(data, settings, {} if eval is None else eval, callbacks)

        signals = make_signals(settings.time_limit, self._group)
        display = make_display(verbose, self._group.is_leader)
        core.train_step = core.train_step.for_horizon(plan.horizon)
        check_plan(core, plan, display)
        run = self._open_run(plan, out, fresh, accept_changes, display)
        self._is_fitting = True
        try:
            return loop.fit(core, plan, run, signals, display)
        finally:
            self._is_fitting = False

    def step(
        self,
        batch: PyTree,
        *,
        lr: float | jax.Array | None = None,
        loss_weight: float | jax.Array | None = None,
        context: PyTree = None,
        per_example: bool = False,
    ) -> dict[str, jax.Array]:
        """Makes one update, for a training loop of your own. It doesn't wait for the device.

        A step whose loss or gradient is not finite changes no weight, and returns NaN as its loss.

        >>> import numpy as np, onward
        >>> trainer = Trainer(np.zeros(()), lambda w, y: (w - y) ** 2, onward.optimizer("sgd", 0.5))
        >>> [float(trainer.step(np.ones(4))["loss"]) for _ in range(2)]
        [1.0, 0.0]

        Args:
            batch: Any nest of arrays.
            lr: The learning rate for this step alone.
            loss_weight: Multiplies the gradient for this step alone. The loss that is returned is unweighted.
            context: Replaces the trainer's context for this step alone.
            per_example: Whether to return each example's own values, beside the batch's `id`.

        Returns:
            The loss and its metrics by name, from before the update.

        Raises:
            UsageError: The trainer has no optimizer, or `lr` is given for one that hides its learning rate.
        """
        core = self._changeable()
        optimizer = self._optimizer()
        overrides: dict[str, Any] = {}
        if lr is not None:
            optimizer.check_rate_can_change()
            overrides["lr"] = lr if isinstance(lr, jax.Array) else check_rate(lr, "lr")
        if loss_weight is not None:
            overrides["loss_weight"] = loss_weight
        controls = core.controls(**overrides) if overrides else None
        if context is not None and "context" not in core.train_step.objective.loss.wants:
            raise UsageError("it is given, but the loss has no `context` parameter. Add one.", "context")
        batch, ids = split_ids(batch)
        report = core.update(batch, controls, place_context(core, context))
        if per_example:
            return example_table(ids, report["examples"])
        for name, tally in report["tallies"].items():
            if isinstance(tally, Statistic):
                report["metrics"] |= tally.finished(name)
        return report["metrics"]

    def reset_optimizer(self) -> None:
        """Returns the optimizer's moments and counts to their initial values. `steps_done` goes on.

        >>> import onward
        >>> trainer = Trainer({"w": 0.0}, lambda model, y: (model["w"] - y) ** 2, onward.optimizer("adam"))
        >>> metrics = trainer.step(1.0)
        >>> trainer.reset_optimizer()
        >>> trainer.steps_done
        1

        Raises:
            UsageError: It is called from a callback of the trainer's own `fit`.
        """
        self._changeable().reset(optimizer=True)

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
        """Loads pretrained weights whose names match, and resets the optimizer and the moving average.

        >>> import numpy as np
        >>> trainer = Trainer({"encoder": np.zeros(2), "head": np.zeros(2)}, lambda model, batch: 0.0)
        >>> pretrained = {"body": np.ones(2)}
        >>> report = trainer.warm_start(pretrained, rename={"body": "encoder"}, skip="head", verbose=0)
        >>> trainer.model["encoder"].tolist()
        [1.0, 1.0]

        Args:
            source: A run folder, a safetensors file, `hf://owner/model/file`, or arrays by name.
            rename: Rules for the source's names, which are applied in order: `{"backbone": "encoder"}`.
            skip: Patterns for the model's arrays that stay as they are, such as a new head.
            layout: `"torch"` translates PyTorch's names and transposes its kernels.
            checkpoint: Which checkpoint of a run to read: `"latest"`, `"best"` or a step.
            ema: Whether to take a run's moving average.
            verbose: 1 prints the report, and 0 doesn't.

        Returns:
            The names that were `loaded`, `missing` from the source, `skipped`, and `unused` by the model.

        Raises:
            UsageError: The source can't be read, no name matches, or an array has another shape.
        """
        arguments = dict(locals())
        core = self._changeable()
        settings = WarmStart.parse({name: arguments[name] for name in WarmStart.model_fields}, "warm_start")
        weights, report = match_weights(settings, core.state.weights())
        core.replace_weights(weights)
        core.schema = core.schema or Schema.from_json(reading_of(settings))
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
        """Sets the weights of least magnitude to zero, once, and resets the optimizer and the moving average.

        >>> import numpy as np
        >>> trainer = Trainer({"kernel": np.array([[1.0], [-5.0]])}, lambda model, batch: 0.0)
        >>> trainer.prune(0.5), trainer.model["kernel"].tolist()
        (['kernel'], [[0.0], [-5.0]])

        Args:
            fraction: How much to prune, from 0 to 1.
            by: `"weight"` prunes that fraction of each unit's weights, and `"unit"` of each kernel's units.
            match: Patterns for the dense and convolution kernels to prune.
            exclude: Patterns for the kernels to leave, such as the output layer's.

        Returns:
            The names of the kernels that were pruned.

        Raises:
            UsageError: The fraction is out of range, or a pattern matches no kernel.
        """
        core = self._changeable()
        choice = Pruning.parse({"fraction": fraction, "by": by, "match": match, "exclude": exclude})
        kernels = choose_kernels(choice, core.train_step.objective.model.kernels, "")
        weights = core.state.weights()
        pruned = {name: prune(weights[name], axes, choice.fraction, by) for name, axes in kernels.items()}
        core.replace_weights(pruned)
        return list(kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint with the weights, the optimizer's state, the step and the seed.

        >>> import onward, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Trainer({"w": 1.0}, lambda model, batch: 0.0).save(folder)
        ...     list(onward.load_weights(folder))
        ['w']

        Args:
            path: The checkpoint's folder. An earlier checkpoint there is replaced in one step.

        Raises:
            UsageError: The folder holds something other than a checkpoint.
            CheckpointError: The files can't be written.
        """
        folder = RunFolder(path)
        if not self._group.from_leader(lambda: folder.is_vacant() or is_checkpoint(folder.path)):
            raise UsageError(f"{folder.path} holds something other than a checkpoint. Save to another path.")
        core = self._core
        core.make_checkpointer().save(folder.path.absolute(), Checkpoint(core.state, core.schema))

    def restore(self, path: str | os.PathLike[str], checkpoint: str | int = "latest") -> None:
        """Takes over the weights, the optimizer's state, the step and the seed from a checkpoint.

        >>> import tempfile
        >>> saved = Trainer({"w": 1.0}, lambda model, batch: 0.0)
        >>> other = Trainer({"w": 0.0}, lambda model, batch: 0.0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     saved.save(folder)
        ...     other.restore(folder)
        >>> float(other.model["w"])
        1.0

        Args:
            path: A folder that `save` wrote, a run folder, or the URL of a run's mirror.
            checkpoint: Which checkpoint of a run to read: `"latest"`, `"best"` or a step.

        Raises:
            UsageError: There is no such checkpoint, or its arrays don't fit this trainer.
            CheckpointError: The checkpoint is damaged.
        """
        core = self._changeable()
        skip: tuple[str, ...] = ()
        if core.train_step.optimizer is None:
            skip = ("optimizer/",) if core.state.ema else ("optimizer/", "ema/")
        repair = "Build the trainer as it was built then, or take the weights alone with warm_start."
        with contextlib.ExitStack() as stack:
            folder = self._group.from_leader(
                lambda: str(stack.enter_context(checkpoint_at(path, checkpoint)))
            )
            core.state, core.schema, _ = core.make_checkpointer().restore(
                Path(folder), core.state, repair, skip
            )

    def _open_training_data(self, data: object) -> Source:
        """A stream that was trained on before goes on where it is."""
        if self._stream is not None and self._stream.data is data:
            return self._stream
        source = open_source(data, "train")
        self._stream = source if isinstance(source, Stream) else None
        return source

    def _open_run(
        self,
        plan: Plan,
        out: str | os.PathLike[str] | None,
        fresh: bool,
        accept_changes: bool,
        display: Display,
    ) -> Run:
        train_step = self._core.train_step
        project = self._project
        declared = project.declared if project else RunSettings
        settings = describe_settings(train_step, plan, project)
        if self._group.size > 1:
            repair = "Give all the same settings and data. For separate runs, add --processes 1."
            self._group.check_same(shared_by_all_processes(settings, declared), repair)
        if out is None:
            return self._memory_run
        path = Path(out).expanduser()
        destination = dataclasses.replace(project.destination, path=path) if project else Destination(path)
        record = describe_run(train_step, plan, settings, project)
        claim = Claim(destination, record, project, declared, fresh, accept_changes)
        checkpointer = self._core.make_checkpointer()
        return FolderRun(
            claim, checkpointer, plan.settings.checkpoint, plan.settings.log, self._group, display
        )

    def _changeable(self) -> TrainerCore:
        if self._is_fitting:
            raise UsageError(
                "A trainer can't be changed during its own fit. Use Trainer.step in a loop instead."
            )
        return self._core

    def _optimizer(self) -> Optimizer:
        optimizer = self._core.train_step.optimizer
        if optimizer is None:
            raise UsageError("This trainer has no optimizer. Build it with onward.optimizer('adam'), say.")
        return optimizer


def _check_same_arrays(old: Mapping[str, Arrays], new: Mapping[str, Arrays]) -> None:
    def outline(groups: Mapping[str, Arrays]) -> dict[str, str]:
        forms: dict[str, str] = {}
        for group in MODEL_GROUPS:
            suffix = " and frozen" if group == "frozen" else ""
            forms |= {
                name: f"{array.dtype}{list(array.shape)}{suffix}" for name, array in groups[group].items()
            }
        return forms

    before = outline(old)
    after = outline(new)
    names = sorted(name for name in before | after if before.get(name) != after.get(name))
    if names:
        clashes = [
            f"{name} is {after.get(name, 'missing')}, not {before.get(name, 'absent')}" for name in names
        ]
        raise UsageError(f"{listing(clashes, 3)}. Build a new Trainer for another architecture.", "model")

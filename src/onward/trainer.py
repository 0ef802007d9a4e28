"""The public object."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import optax

from onward.checkpoint.checkpointer import Checkpoint
from onward.data.collate import split_ids
from onward.data.dividing import dividing_among
from onward.data.load import open_source
from onward.data.loader import TrainingData
from onward.data.pipeline import Batch
from onward.data.schema import Schema
from onward.data.settings import Loading
from onward.data.sources import Source
from onward.data.stages import Stage
from onward.data.streams import Stream
from onward.engine.initialization import split_state
from onward.engine.model import split_model
from onward.engine.settings import TrainerSettings
from onward.engine.state import MODEL, MODEL_GROUPS
from onward.errors import UsageError, brief, listing
from onward.logs.display import Display, make_display
from onward.metrics import Statistic
from onward.optim.lora import SCALE
from onward.optim.optimizers import Optimizer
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
from onward.train.description import describe_run, describe_settings, format_2_checksums
from onward.train.inference import Inference, copy_model, example_table, place_context
from onward.train.microbatches import fewest_that_fit
from onward.train.out_of_memory import explaining_memory
from onward.train.plan import Plan
from onward.train.settings import FitSettings, RunSettings
from onward.train.signals import make_signals
from onward.utils.distributed import ALONE
from onward.utils.integers import integer_ranges
from onward.utils.trees import Arrays, PyTree, count_rows
from onward.utils.user_code import find_definitions
from onward.warm_start.match import LoadReport, match_weights
from onward.warm_start.settings import WarmStart
from onward.warm_start.sources import reading_of

Patterns = str | Sequence[str]


class Trainer(Inference):
    """Trains a model to minimize a loss.

    Call `fit` for a complete run with evaluation, logging and checkpoints, or call `step` in a training loop
    of your own.

    >>> import numpy as np, onward
    >>> def loss(model, batch):
    ...     return (batch["x"] @ model["w"] - batch["y"]) ** 2
    >>> data = {"x": np.eye(2), "y": np.array([3.0, -1.0])}
    >>> trainer = onward.Trainer({"w": np.zeros(2)}, loss, onward.optimizer("sgd", lr=0.5))
    >>> history = trainer.fit(data, batch_size=2, duration="30 epochs", verbose=0)
    >>> [round(w, 3) for w in trainer.model["w"].tolist()]
    [3.0, -1.0]

    Args:
        model: A Flax NNX, Equinox or Keras model, `onward.linen(...)`, or a pytree of arrays. The trainer
            works on a copy, so your object is never changed. You can also pass a function that builds the
            model. It receives random keys if it has a parameter called `rngs` or `key`.
        loss: A function of `(model, batch)` that returns the loss, or the loss and a dict of metrics. It can
            also have parameters called `key`, `step`, `training`, `ema`, `context` and `state`, which Onward
            fills in.
        optimizer: The result of `onward.optimizer`, or any Optax optimizer. A trainer without an optimizer
            can still evaluate and predict.
        phases: Several losses and optimizers that update parts of the model in turn, as in a GAN. Pass it
            instead of `loss`. It maps each phase's name to its `loss`, and optionally its own `optimizer`,
            the weights to update as `train_only`, and a number of updates as `repeat`.
        seed: The random seed. It determines the order of the data and all other randomness, such as dropout.
        freeze: Name patterns for the weights to freeze, such as `["encoder*"]`.
        train_only: Name patterns for the weights to train. All other weights are frozen. With `lora`, these
            weights are trained in full, beside its factors.
        lora: Fine-tunes with LoRA (low-rank adaptation), and freezes the model's own weights. Pass the rank,
            or settings such as `{"rank": 8, "alpha": 16, "dropout": 0.05, "targets": ["q_proj", "v_proj"]}`.
        unfreeze: When frozen weights start to train, by name pattern, such as `{"encoder": "2 epochs"}`.
        freeze_batchnorm: Whether BatchNorm layers use their running statistics during training, without
            updating them.
        l2: The strength λ of L2 regularization, which adds ½λΣw² to the loss. Biases and normalization scales
            are excluded.
        model_losses: Whether to add the model's own regularization losses to the loss.
        ema: The decay of an EMA (exponential moving average) of the weights, such as 0.999. It is
            debiased, so the initial weights have no share in it. By default, no EMA is kept.
        microbatches: Gradient accumulation: each batch is split into this many microbatches, and their
            gradients are added up for one update. `"auto"` takes the fewest that fit in memory.
        recompute: Gradient checkpointing: name patterns for the submodules whose activations are recomputed
            in the backward pass, to save memory.
        precision: Mixed precision: the dtype to compute in, which is `"float32"`, `"bfloat16"` or
            `"float16"`. With `{"frozen": "bfloat16"}`, the frozen weights are held in 16 bits. With
            `{"matmul": "highest"}`, a GPU or TPU computes float32 matrix products without rounding.
        targeted_dropout: Turns on targeted dropout, which prepares a model for pruning. Pass `True`, or
            settings such as `{"gamma": 0.75, "alpha": 0.66, "exclude": "head"}`.
        sharding: How the weights and the optimizer's state are placed on the devices. `"data"` copies them to
            every device (data parallelism), and `"fsdp"` splits them across the devices. For tensor
            parallelism, pass a `mesh` and `rules`, such as `{"mesh": {"model": 4}, "rules": {"*/up/kernel":
            [None, "model"]}}`.
        devices: How many devices to use, or a list of devices. By default, all are used.
        deterministic: Whether to use only deterministic GPU kernels, so that results repeat bit for bit.
            With `False`, XLA chooses the fastest kernels.
        compiler_options: XLA compiler options. They apply only to this trainer's programs.
        cpu_rewrites: Whether to use Onward's faster CPU versions of some operations. With `False`, JAX's own
            operations are used.
        state: The initial value of buffers that the loss updates itself. The loss receives them as `state`,
            and returns their new value as its third result.
        context: Constant arrays or a second model, such as a teacher, that the loss receives as `context`.
            The context is neither trained nor saved.
        preprocess: A preprocessing function with a parameter called `example` or `batch`. It is applied to
            all data, except for the batches that you pass to `step`.

    Raises:
        UsageError: A setting is invalid, a name pattern matches nothing, or the model has no weights to
            train.
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any] | None = None,
        optimizer: Optimizer | optax.GradientTransformation | None = None,
        *,
        phases: Mapping[str, Mapping[str, Any]] | None = None,
        seed: int = 0,
        freeze: Patterns = (),
        train_only: Patterns | None = None,
        lora: int | Mapping[str, Any] | None = None,
        unfreeze: Mapping[str, str | int] | None = None,
        freeze_batchnorm: bool = False,
        l2: float | Mapping[str, Any] | None = None,
        model_losses: bool = True,
        ema: float | None = None,
        microbatches: int | Literal["auto"] = 1,
        recompute: Patterns = (),
        precision: str | Mapping[str, Any] = "float32",
        targeted_dropout: bool | Mapping[str, Any] | None = None,
        sharding: str | Mapping[str, Any] = "data",
        devices: int | Sequence[Any] | None = None,
        deterministic: bool = True,
        compiler_options: Mapping[str, Any] | None = None,
        cpu_rewrites: bool = True,
        state: PyTree = None,
        context: PyTree = None,
        preprocess: Callable[..., Any] | None = None,
    ) -> None:
        arguments = locals() | {"compiler_options": dict(compiler_options or {})}
        settings = TrainerSettings.parse({name: arguments[name] for name in TrainerSettings.model_fields})
        with explaining_memory(core=None):
            core = TrainerCore(model, loss, optimizer, phases, settings, state, context, devices, preprocess)
        super().__init__(core)
        self._group = self._core.placement.group
        self._project: Project | None = None  # The config that it was built from, which its run then keeps.
        self._model_code = find_definitions([model])
        self._memory_run = MemoryRun(self._core.make_checkpointer())
        self._stream: tuple[object, Stream] | None = None  # The data as it was given, and its source.
        self._is_fitting = False

    @property
    def model(self) -> Any:
        """A copy of the model with the current weights, in evaluation mode.

        It is an ordinary model of the library that you built it with. To replace the trainer's weights,
        assign a model with the same structure to this property. The optimizer's state is kept.

        With `lora`, the factors are merged into the model's kernels. If an assigned model has other values
        for a kernel, these become its frozen base, and the EMA of the weights starts anew.

        Raises:
            UsageError: The assigned model's arrays have different names, shapes or dtypes.
        """
        return copy_model(self._core, ema=False)

    @model.setter
    def model(self, model: Any) -> None:
        core = self._changeable()
        objective = core.train_step.objective
        hand_state = None
        if objective.model.hand_state:
            model, hand_state = split_state(model)
        if hand_state is None:
            hand_state = self.state
        takes_state = all("state" in loss.wants for loss in core.train_step.losses)
        model_def, groups = split_model(
            model, hand_state, objective.settings, takes_state, objective.model.warn
        )
        groups = core.placement.own(groups)
        _check_same_arrays(vars(core.state), groups)
        has_new_bases = objective.model.lora is not None and _keep_factors(core, groups)
        if model_def != objective.model:
            objective = dataclasses.replace(objective, model=model_def)
            core.train_step = dataclasses.replace(core.train_step, objective=objective)
        params = groups.pop("params")
        core.state = core.state.replace(**groups).with_weights(params)
        # Before the first step, nothing has been averaged yet. Averaged factors belong to their old bases.
        core.reset(ema=core.step == 0 or has_new_bases)

    @property
    def steps_done(self) -> int:
        """The number of training steps so far, including skipped steps."""
        return self._core.step

    @property
    def steps_skipped(self) -> int:
        """The number of steps that were skipped because their loss or gradient was NaN or infinite."""
        return int(self._core.state.counters["skipped"])

    def fit(
        self,
        train: object,
        *,
        batch_size: int | None,
        duration: str | int,
        eval: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        transform: Callable[..., Any] | Sequence[Any] | None = None,
        buckets: int | Sequence[int] | None = None,
        ragged: Patterns = (),
        pack: int | None = None,
        workers: int | Mapping[str, Any] = 0,
        callbacks: Sequence[Callback | Callable[[RunView], Mapping[str, Any] | None]] = (),
        log: Mapping[str, Any] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        early_stopping: str | Mapping[str, Any] | None = None,
        plateau: str | Mapping[str, Any] | None = None,
        generate: bool | Mapping[str, Any] | None = None,
        nonfinite: Literal["stop", "skip"] | None = None,
        nonfinite_limit: int | None = None,
        time_limit: str | None = None,
        updates_per_dispatch: int | None = None,
        fresh: bool = False,
        accept_changes: bool = False,
        verbose: int = 1,
    ) -> list[dict[str, float]]:
        """Trains the model for `duration`, with evaluation, logging and checkpoints.

        If the run folder `out` already has a checkpoint, training resumes from it.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer(np.zeros(()), lambda w, y: (w - y) ** 2, onward.optimizer("sgd", 0.5))
        >>> history = trainer.fit(np.ones(8), batch_size=4, duration=2, eval={"val": np.ones(2)}, verbose=0)
        >>> history[-1]["step"], history[-1]["val/loss"]
        (2, 0.0)

        Args:
            train: The training data: a dict of arrays, a path, a dataset whose items are examples, or a
                stream of examples. With `batch_size=None`, it is a list, a dataset or an iterable of batches,
                or a PyTorch `DataLoader`.
            batch_size: The number of examples in each step. An epoch has `len(train) // batch_size` steps.
                Pass `None` if the data is already batched. An epoch then has `len(train)` steps.
            duration: The total length of the run, such as `"10 epochs"` or `"5000 steps"`. Steps that have
                already been trained count towards it. A plain number means steps.
            eval: Evaluation datasets by name, such as `{"val": data}`. Each is evaluated after every epoch
                and at the end. Wrap a dataset in `EvalSet` to give it different settings.
            out: The run folder, where checkpoints and logs are written. Without it, nothing is written to
                disk.
            transform: Data augmentation for the training data: a function `transform(example, rng)` or
                `transform(batch, rng)`, or a list of such functions and Keras augmentation layers.
            buckets: For variable-length fields, the number of padded lengths to use, or a list of those
                lengths.
            ragged: Fields to treat as variable-length. They are padded and masked even if all their lengths
                in the first batch are equal.
            pack: Sequence packing: the number of tokens in a row. Each row is filled with whole examples, and
                `batch_size` counts rows.
            workers: The number of data loader worker processes, or settings such as `{"count": 4, "kind":
                "thread", "ahead": 8}`.
            callbacks: Functions that are called with a `RunView` after every epoch and at the end. Wrap a
                function in `Callback` to call it at a different interval.
            log: Logging settings, such as `{"every": "50 steps", "tensorboard": False}`.
            checkpoint: Checkpoint settings, such as `{"every": "10 minutes", "keep": 3, "best":
                "val/accuracy"}`.
            early_stopping: The name of a metric to monitor for early stopping, or settings such as
                `{"metric": "val/loss", "patience": 5, "min_gain": 0.001}`.
            plateau: Reduces the learning rate when a metric has stopped improving, like `ReduceLROnPlateau`.
                Pass the metric's name, or settings such as `{"metric": "val/loss", "factor": 0.5,
                "patience": 2}`.
            generate: For a language model, logs generated answers to the prompts of each evaluation dataset.
                Pass `True`, or settings such as `{"max_new_tokens": 32, "metrics": ["exact_match"]}`.
            nonfinite: What to do when the loss or a gradient is NaN or infinite. `"stop"`, the default, ends
                the run with an error. `"skip"` skips that step's update.
            nonfinite_limit: With `nonfinite="skip"`, how many steps in a row may be skipped before the run
                stops. The default is 10.
            time_limit: A wall-clock limit, such as `"4 hours"`, after which the run saves a checkpoint and
                exits.
            updates_per_dispatch: The maximum number of steps in one call to the device, like
                `steps_per_execution` in Keras. By default, Onward chooses it.
            fresh: Whether to delete the existing run in `out`, and start over.
            accept_changes: Whether to resume even though settings that affect the weights have changed.
            verbose: 0 shows only warnings, 1 shows progress, and 2 also shows every logged step and every
                checkpoint save.

        Returns:
            The history: a dict of metrics for each step at which anything was logged. It covers the whole
            run, including the steps before a resume.

        Raises:
            UsageError: An argument or the data is invalid, a label is no class, or the run in `out` was
                trained with different settings.
            CheckpointError: The run's files can't be written, or all its checkpoints are damaged.
            NonFiniteError: Training diverged. The last good state is saved first.
            KeyboardInterrupt: Ctrl-C was pressed. A checkpoint is saved first.
            SystemExit: The process received SIGTERM (code 143), or the time limit was reached (code 75). A
                checkpoint is saved first.
        """
        arguments = dict(locals())
        core = self._changeable()
        self._check_has_optimizer()
        given = {name: arguments[name] for name in FitSettings.model_fields if arguments[name] is not None}
        settings = FitSettings.parse(given | {"duration": duration})
        if verbose not in (0, 1, 2):
            raise UsageError(f"expected 0, 1 or 2, but got {brief(verbose)}.", "verbose")
        needing_a_folder = ["checkpoint"] if checkpoint else []
        needing_a_folder += [f"log.{name}" for name in settings.log.needing_a_folder()]
        needing_a_folder += [name for name in ("fresh", "accept_changes") if arguments[name]]
        if needing_a_folder and out is None:
            raise UsageError(
                "this option needs a run folder. Pass one, for example out='runs/first'.", needing_a_folder[0]
            )
        loading = Loading.parse({name: arguments[name] for name in Loading.model_fields})
        stages = core.stages + Stage.of(transform=transform)
        source = self._open_training_data(train)
        # Without a run folder, there is no earlier run whose bits could be promised.
        data = TrainingData(source, loading, stages, core.state.seed, accept_changes or out is None)
        plan = Plan(data, settings, {} if eval is None else eval, callbacks)
        if settings.generate and not plan.evaluations:
            raise UsageError(
                "the prompts come from the evaluation datasets, but there are none. Add one.", "generate"
            )

        signals = make_signals(settings.time_limit, self._group)
        display = make_display(verbose, self._group.is_leader)
        core.train_step = core.train_step.for_horizon(plan.horizon)
        check_plan(core, plan, display)
        run = self._open_run(plan, out, fresh, accept_changes, display)
        self._is_fitting = True
        try:
            with explaining_memory(core, batch_size):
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
        """Trains on one batch, for use in a custom training loop.

        The call is asynchronous: it returns without waiting for the device, except for a large recurrent
        model on a CPU. If the loss or a gradient is NaN or infinite, the weights are not changed, and the
        returned loss is NaN.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer(np.zeros(()), lambda w, y: (w - y) ** 2, onward.optimizer("sgd", 0.5))
        >>> [float(trainer.step(np.ones(4))["loss"]) for _ in range(2)]
        [1.0, 0.0]

        Args:
            batch: The batch, as any pytree of arrays.
            lr: Overrides the learning rate, for this step only.
            loss_weight: A factor that multiplies the gradient, for this step only. The returned loss is not
                multiplied.
            context: Overrides the trainer's context, for this step only.
            per_example: Whether to return the loss and metrics of each example instead of their means. If the
                batch has an `id` field, that is returned too.

        Returns:
            The loss and the metrics by name, computed before the update.

        Raises:
            UsageError: The trainer has no optimizer, or `lr` is given for a prebuilt Optax optimizer whose
                learning rate Onward can't change. Also raised if the loss uses an integer that doesn't fit in
                32 bits, or takes a label that is no class for another class.
        """
        core = self._changeable()
        self._check_has_optimizer()
        overrides: dict[str, Any] = {}
        if lr is not None:
            core.train_step.check_rate_can_change("lr")
            overrides["lr"] = lr if isinstance(lr, jax.Array) else check_rate(lr, "lr")
        if loss_weight is not None:
            overrides["loss_weight"] = loss_weight
        controls = core.controls(**overrides) if overrides else None
        if context is not None and not any("context" in loss.wants for loss in core.train_step.losses):
            raise UsageError(
                "a context was passed, but the loss has no parameter called `context`. Add that parameter.",
                "context",
            )
        batch, ids = split_ids(batch)
        placed_context = place_context(core, context)
        core.thaw()
        if core.train_step.awaits_microbatches:
            core.use_microbatches(fewest_that_fit(core, batch, count_rows(batch), placed_context))
        checked = Batch(batch, {}, (0, 0), ranges=integer_ranges(batch))
        core.checks.check(core.loss_call(in_chunks=False, context=placed_context), checked, skips=True)
        with explaining_memory(core):
            report = core.for_user(core.update(batch, controls, placed_context))
        if per_example:
            return example_table(ids, report["examples"])
        for name, tally in report["tallies"].items():
            if isinstance(tally, Statistic):
                report["metrics"] |= tally.finished(name)
        return report["metrics"]

    def reset_optimizer(self) -> None:
        """Resets the optimizer's state, such as Adam's moments and step count.

        The weights and `steps_done` are not changed.

        >>> import onward
        >>> trainer = onward.Trainer(0.0, lambda w, y: (w - y) ** 2, onward.optimizer("adam"))
        >>> metrics = trainer.step(1.0)
        >>> trainer.reset_optimizer()
        >>> trainer.steps_done
        1

        Raises:
            UsageError: The method is called from a callback while this trainer's `fit` is running.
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
        """Loads pretrained weights into the model, matching them by name.

        The optimizer's state and the EMA of the weights are reset.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"encoder": np.zeros(2), "head": np.zeros(2)}, lambda model, batch: 0.0)
        >>> pretrained = {"body": np.ones(2)}
        >>> report = trainer.warm_start(pretrained, rename={"body": "encoder"}, skip="head", verbose=0)
        >>> trainer.model["encoder"].tolist()
        [1.0, 1.0]

        Args:
            source: Where the weights come from: a run folder, a safetensors file, a file on the Hugging Face
                Hub as `hf://owner/model/file`, or a dict of arrays by name.
            rename: Rules that rename the source's weights to match the model's, such as `{"backbone":
                "encoder"}`. They are applied in order.
            skip: Name patterns for the model's weights that keep their current values, such as a new head.
            layout: Use `"torch"` for PyTorch weights. Their names are translated, and their kernels are
                transposed.
            checkpoint: If the source is a run, which checkpoint to load: `"latest"`, `"best"` or a step
                number.
            ema: If the source is a run, whether to load the EMA of its weights.
            verbose: 1 prints a report of what was loaded, and 0 prints only warnings.

        Returns:
            A report of the names that were `loaded`, `missing` from the source, `skipped`, or `unused` by the
            model.

        Raises:
            UsageError: The source can't be read, no name matches, or a matching array has a different shape.
        """
        arguments = dict(locals())
        core = self._changeable()
        settings = WarmStart.parse({name: arguments[name] for name in WarmStart.model_fields}, "warm_start")
        model = core.train_step.objective.model
        forms = jax.eval_shape(core.state.weights)  # The arrays themselves could then not be freed.
        own_forms = {name: forms[name] for name in model.own_names(forms)}
        read = functools.partial(match_weights, settings, own_forms, model.aliases)
        # A trained optimizer must outlast a source that is refused. A new one can make room for the source.
        checked = read() if core.step else None
        with core.starting_anew():
            weights, report, warnings = checked or read()
            core.replace_weights(weights)
            weights.clear()
        core.schema = core.schema or Schema.from_json(reading_of(settings))
        display = make_display(verbose, self._group.is_leader)
        display.say(str(report))
        for warning in warnings:
            display.warn(warning)
        return report

    def prune(
        self,
        fraction: float,
        *,
        by: Literal["weight", "unit"] = "weight",
        match: Patterns = "*",
        exclude: Patterns = (),
    ) -> list[str]:
        """Sets the weights with the smallest magnitude to zero.

        This is one-shot pruning: further training can make the weights nonzero again. The optimizer's state
        and the EMA of the weights are reset.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"kernel": np.array([[1.0], [-5.0]])}, lambda model, batch: 0.0)
        >>> trainer.prune(0.5), trainer.model["kernel"].tolist()
        (['kernel'], [[0.0], [-5.0]])

        Args:
            fraction: The fraction to prune, from 0 to 1.
            by: `"weight"` prunes that fraction of each unit's weights. `"unit"` prunes that fraction of each
                kernel's units, starting with the smallest norm.
            match: Name patterns for the dense and convolution kernels to prune.
            exclude: Name patterns for kernels that are not pruned, such as the output layer's.

        Returns:
            The names of the kernels that were pruned.

        Raises:
            UsageError: The fraction is out of range, or a name pattern matches no kernel.
        """
        core = self._changeable()
        choice = Pruning.parse({"fraction": fraction, "by": by, "match": match, "exclude": exclude})
        model = core.train_step.objective.model
        kernels = choose_kernels(choice, model.kernels, model.aliases, "")
        weights = core.state.for_evaluation().weights()
        pruned = {}
        for name, axes in kernels.items():
            kernel = model.own_array(name, weights)
            pruned[name] = prune(kernel, axes, choice.fraction, by).astype(weights[name].dtype)
        with core.starting_anew():
            core.replace_weights(pruned)
        return list(kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves a checkpoint with the weights, the optimizer's state, the step count and the seed.

        >>> import onward, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     onward.Trainer({"w": 1.0}, lambda model, batch: 0.0).save(folder)
        ...     list(onward.load_weights(folder))
        ['w']

        Args:
            path: The folder to save the checkpoint in. An existing checkpoint there is replaced atomically.

        Raises:
            UsageError: The folder contains something other than a checkpoint.
            CheckpointError: The files can't be written.
        """
        folder = RunFolder(path)
        if not self._group.from_leader(lambda: folder.is_vacant() or is_checkpoint(folder.path)):
            raise UsageError(
                f"{folder.path} contains something other than a checkpoint. Save to another path."
            )
        core = self._core
        core.make_checkpointer().save(folder.path.absolute(), Checkpoint(core.state, core.schema))

    def restore(self, path: str | os.PathLike[str], checkpoint: str | int = "latest") -> None:
        """Loads the weights, the optimizer's state, the step count and the seed from a checkpoint.

        >>> import onward, tempfile
        >>> saved = onward.Trainer({"w": 1.0}, lambda model, batch: 0.0)
        >>> other = onward.Trainer({"w": 0.0}, lambda model, batch: 0.0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     saved.save(folder)
        ...     other.restore(folder)
        >>> float(other.model["w"])
        1.0

        Args:
            path: A folder that `save` wrote, a run folder, or the URL of a run's mirror.
            checkpoint: If `path` is a run, which checkpoint to load: `"latest"`, `"best"` or a step number.

        Raises:
            UsageError: There is no such checkpoint, or its arrays don't match this trainer's in name, shape
                or dtype.
            CheckpointError: The checkpoint is damaged.
        """
        core = self._changeable()
        skip: tuple[str, ...] = ()
        if core.train_step.optimizer is None:
            skip = ("optimizer/",) if core.state.ema else ("optimizer/", "ema/")
        repair = (
            "Build the trainer with the same model and settings as when it was saved, or load only the "
            "weights with warm_start."
        )
        with contextlib.ExitStack() as stack:
            folder = self._group.from_leader(
                lambda: str(stack.enter_context(checkpoint_at(path, checkpoint)))
            )
            saved = core.make_checkpointer().open(Path(folder), core.state, repair, skip)
            lora = core.train_step.objective.model.lora
            if lora:
                lora.check_scale(float(saved.read(MODEL + SCALE)), repair)
            core.state = saved.load()
            core.schema = saved.schema
            self._group.gather(None)  # A download is deleted next, which the others may still be reading.

    def _open_training_data(self, data: object) -> Source:
        """A stream that was trained on before goes on where it is."""
        if self._stream is not None and self._stream[0] is data:
            return self._stream[1]
        # Only a path is sure to be opened without the user's code, which may differ among processes.
        with dividing_among(self._group if isinstance(data, str | os.PathLike) else ALONE):
            source = open_source(data, "train")
        self._stream = (data, source) if isinstance(source, Stream) else None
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
        if out is None and self._group.size == 1:  # Describing the settings reads the data, for its checksum.
            return self._memory_run
        declared = project.declared if project else RunSettings
        settings = describe_settings(train_step, plan, project)
        if self._group.size > 1:
            repair = (
                "Give all processes the same settings and data. To train independent runs instead, add "
                "--processes 1."
            )
            self._group.check_same(shared_by_all_processes(settings, declared), repair)
        if out is None:
            return self._memory_run
        path = Path(out).expanduser()
        destination = dataclasses.replace(project.destination, path=path) if project else Destination(path)
        record = describe_run(train_step, plan, settings, project, self._model_code)
        old_checksums = functools.partial(format_2_checksums, plan)
        claim = Claim(destination, record, project, declared, fresh, accept_changes, old_checksums)
        checkpointer = self._core.make_checkpointer()
        return FolderRun(
            claim, checkpointer, plan.settings.checkpoint, plan.settings.log, self._group, display
        )

    def _changeable(self) -> TrainerCore:
        if self._is_fitting:
            raise UsageError(
                "A trainer can't be changed while its fit is running. To change it between steps, write "
                "your own loop with Trainer.step."
            )
        return self._core

    def _check_has_optimizer(self) -> None:
        if self._core.train_step.optimizer is None:
            raise UsageError(
                "This trainer has no optimizer. Pass one to Trainer, for example onward.optimizer('adam')."
            )


def _keep_factors(core: TrainerCore, groups: dict[str, Arrays]) -> bool:
    """Puts LoRA's factors into the groups of an assigned model. Returns whether any kernel has changed.

    A kernel that is assigned as it was handed out stays split into its base and its factors.
    """
    model = core.train_step.objective.model
    assert model.lora is not None
    held = core.state.for_evaluation().model_arrays()
    changed = []
    for name in model.lora.kernels:
        assigned = groups["frozen"][name]
        if (assigned == model.own_array(name, held).astype(assigned.dtype)).all():
            groups["frozen"][name] = held[name]
        else:
            changed.append(name)
    groups["params"] |= {name: held[name] for name in model.lora.factors_of(held)}
    groups["params"] |= core.placement.own(model.lora.cleared(changed, held))
    return bool(changed)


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
        raise UsageError(
            f"the assigned model doesn't match the trainer's: {listing(clashes, 3)}. Build a new Trainer "
            "for a different architecture.",
            "model",
        )

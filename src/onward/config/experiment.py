"""Builds a config into the same objects that a Python program makes, and trains with the same `fit`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from onward.config.datasets import Datasets
from onward.config.imports import resolve
from onward.config.jobs import Job
from onward.config.objects import bind, build_function, call, offer, resolve_arguments
from onward.config.pretrained import Loaded, Pretrained, load_pretrained, with_numbered_classes
from onward.config.projects import make_project, saved_spec
from onward.config.revisions import recorded_addresses, with_revisions
from onward.config.schema import OptimizerBlock
from onward.data.loader import Loader, TrainingData
from onward.data.schema import Spec, spec_from_json
from onward.data.settings import Loading
from onward.data.stages import Stage
from onward.engine.loss import UserFunction
from onward.engine.phases import read_phases
from onward.engine.settings import TrainerSettings
from onward.errors import OnwardError, UsageError, listing
from onward.logs.display import make_display
from onward.optim.optimizers import HIDDEN_RATE, optimizer
from onward.optim.settings import Recipe
from onward.runs.folder import RunFolder
from onward.runs.mirror.sync import has_checkpoint
from onward.runs.project import Destination
from onward.runs.repair import FrozenWeightsLost
from onward.train.callbacks import Callback
from onward.train.checks import adapt_to_data
from onward.train.core import TrainerCore
from onward.train.monitor import say_notes
from onward.train.plan import EvalSet, Plan
from onward.train.settings import FitSettings, GenerateSettings
from onward.trainer import Trainer
from onward.utils.distributed import ALONE, ProcessGroup
from onward.utils.extras import require
from onward.utils.seeding import seed_globals
from onward.utils.signatures import signature_of


@contextlib.contextmanager
def build(job: Job) -> Iterator["Experiment"]:
    """Imports a config's code while the block lasts, and finds the mistakes that are quick to find."""
    config = job.config
    with job.active():
        experiment = Experiment(job)
        experiment.datasets.check_paths()
        if config.predict:
            UserFunction(experiment.predict_function(), "predict")
        yield experiment


class Experiment:
    """The objects that a config describes. Each is built when it is first needed, inside `job.active()`."""

    def __init__(self, job: Job) -> None:
        self._describe(job, ALONE)

    def _describe(self, job: Job, group: ProcessGroup) -> None:
        self.job = job
        self.config = job.config
        self.datasets = Datasets(job, group)

    def check(self) -> None:
        """Finds what is wrong with the config's names, arguments and data, without building its model."""
        config = self.config
        if config.model.use:
            bind(config.model.use, config.model.arguments, "model")
        read_phases(**self.recipe(self.optimizer()))
        Plan(self.plan.data, config, self.eval_sets(), self.callbacks())

    def train(
        self,
        destination: Destination,
        group: ProcessGroup,
        *,
        fresh: bool = False,
        accept_changes: bool,
        verbose: int,
    ) -> None:
        run = destination.fork.run if destination.fork else destination.path
        addresses = [] if fresh else group.from_leader(lambda: recorded_addresses(run))
        self._describe(with_revisions(self.job, addresses), group)
        config = self.config
        optimizer = self.optimizer()
        source = self.datasets.splits["train"]
        eval_sets = self.eval_sets()
        data = self.plan.data
        spec: Spec = {}
        # Reading for the spec would go back over data that a resumed run has used, or over all of it.
        if (source.runs_user_code or self._sizes_a_head) and not fresh:
            spec = spec_from_json(group.from_leader(lambda: saved_spec(run)))
        if not spec:
            with contextlib.closing(make_display(verbose, group.is_leader)) as display:
                spec = self._spec_of(Loader(data, working=display.working, group=group))
        trainer = self.trainer(spec, optimizer)
        # A resumed run has its weights already, and doesn't need the source to be there any more.
        if config.warm_start and (fresh or not group.from_leader(lambda: self._has_begun(destination))):
            trainer.warm_start(**dict(config.warm_start), verbose=verbose)
        callbacks = self.callbacks()
        trainer._project = make_project(self.job, destination, spec)
        fit = functools.partial(
            trainer.fit,
            source,
            eval=eval_sets,
            callbacks=callbacks,
            out=destination.path,
            fresh=fresh,
            accept_changes=accept_changes,
            verbose=verbose,
            **self.fit_arguments(),
        )
        try:
            fit()
        except FrozenWeightsLost as lost:
            if not config.warm_start:
                raise
            # The warm start's source has the weights that the run froze, unless it has changed since.
            try:
                trainer.warm_start(**dict(config.warm_start), verbose=0)
            except OnwardError:
                raise lost from None
            fit()

    def preview(self) -> "Preview":
        """The trainer and its batches before the first update, without evaluation or callbacks."""
        optimizer = self.optimizer()
        plan = self.plan
        with contextlib.closing(make_display(1)) as display:
            loader = Loader(plan.data, working=display.working)
        say_notes(display, [loader.pipeline.source])
        trainer = self.trainer(self._spec_of(loader), optimizer)
        if self.config.warm_start:
            trainer.warm_start(**dict(self.config.warm_start))
        return Preview(trainer, plan, loader)

    def fit_arguments(self) -> dict[str, Any]:
        """`fit`'s arguments for the batches, the duration and the settings that go with them."""
        loading = self.config.data.model_dump(include=set(Loading.model_fields))
        settings = self.config.model_dump(include=set(FitSettings.model_fields))
        settings["generate"] = self.generate_settings()
        return {"transform": self.datasets.transform, **loading, **settings}

    def generate_settings(self) -> GenerateSettings | None:
        """The `generate` block, with functions in place of their names."""
        settings = self.config.generate
        if settings is None:
            return None
        return settings.model_copy(
            update={"metrics": resolve_arguments(settings.metrics, "generate.metrics")}
        )

    @functools.cached_property
    def plan(self) -> Plan:
        """The run without its evaluation sets and callbacks, which some commands never need."""
        source = self.datasets.splits["train"]
        stages = Stage.of(preprocess=self.datasets.preprocess, transform=self.datasets.transform)
        return Plan(TrainingData(source, self.config.data, stages, self.config.seed), self.config, {}, [])

    def eval_sets(self) -> dict[str, EvalSet]:
        sources = self.datasets.for_evaluation()
        return {
            name: EvalSet(each, **self.config.eval.of(name).model_dump()) for name, each in sources.items()
        }

    def callbacks(self) -> list[Callback]:
        callbacks = []
        for index, code in enumerate(self.config.callbacks):
            function = build_function(code, f"callbacks.{index}", ("every",), **self.datasets.offered)
            callbacks.append(Callback(function, str(code.every)))
        return callbacks

    def predict_function(self) -> Any:
        code = self.config.predict
        return build_function(code, "predict") if code else None

    def optimizer(self) -> Any:
        """The top-level optimizer."""
        return _build_optimizer(self.config.optimizer)

    def recipe(self, optimizer: Any) -> dict[str, Any]:
        """`Trainer`'s `loss`, `optimizer` and `phases`. Without the top-level `optimizer`, nothing trains."""
        config = self.config
        if config.loss:
            return {"loss": build_function(config.loss, "loss"), "optimizer": optimizer, "phases": None}
        phases = {}
        for name, block in (config.phases or {}).items():
            phase = {"train_only": block.train_only, "repeat": block.repeat}
            with _within(f"phases.{name}"):
                own = _build_optimizer(block.optimizer) if block.optimizer and optimizer else None
                phases[name] = phase | {"loss": build_function(block.loss, "loss"), "optimizer": own}
        return {"loss": None, "optimizer": optimizer if config.uses_top_optimizer else None, "phases": phases}

    def trainer(self, spec: Spec, optimizer: Any = None) -> Trainer:
        """A new trainer, whose model is sized for data of this spec."""
        config = self.config
        preprocess = self.datasets.preprocess
        builders: dict[str, Any] = {}
        for key, code in {"model": config.model, "state": config.state, "context": config.context}.items():
            if code and code.use:
                builders[key] = offer(bind(code.use, code.arguments, key), code.arguments, {"spec": spec})
        recipe = self.recipe(optimizer)
        settings = config.model_dump(include=set(TrainerSettings.model_fields))
        if config.model.pretrained:
            loaded = self._load(config.model.pretrained, spec)
            builders["model"] = loaded.module
            if settings.get("lora") and loaded.head:  # A new head has nothing to adapt, and trains in full.
                settings["train_only"] = [*(settings["train_only"] or ()), *loaded.head]
        seed_globals(config.seed)
        devices = self.job.devices
        return Trainer(preprocess=preprocess, devices=devices, **recipe, **builders, **settings)

    @property
    def _sizes_a_head(self) -> bool:
        pretrained = self.config.model.pretrained
        return pretrained is not None and pretrained.is_classifier

    @property
    def _target(self) -> str:
        """The field that has the labels. A built-in loss names it."""
        return str(self.config.loss.arguments.get("target", "y")) if self.config.loss else "y"

    def _spec_of(self, loader: Loader) -> Spec:
        if not self._sizes_a_head:
            return loader.spec
        return with_numbered_classes(loader.spec, self._target, loader.pipeline)

    def _load(self, settings: Pretrained, spec: Spec) -> Loaded:
        require("torch", "transformers", "a pretrained model", "model")  # Only then can it be seeded.
        seed_globals(self.config.seed)
        loaded = load_pretrained(settings, spec, self._target)
        if loaded.missing:
            make_display(0).warn(
                f"{settings.source} has no values for these weights, so they start at random: "
                f"{listing(loaded.missing)}."
            )
        return loaded

    def _has_begun(self, destination: Destination) -> bool:
        if destination.fork or RunFolder(destination.path).steps():
            return True
        mirror = self.config.checkpoint.mirror
        return mirror is not None and has_checkpoint(mirror)


class Preview:
    """A config's trainer as `fit` would set it up, for the commands that look inside."""

    def __init__(self, trainer: Trainer, plan: Plan, loader: Loader) -> None:
        self.trainer = trainer
        self.plan = plan
        self.loader = loader
        self.core: TrainerCore = trainer._core
        self.core.schema = loader.schema
        self.core.train_step = self.core.train_step.for_horizon(plan.horizon)
        adapt_to_data(self.core, loader, known={})


def _build_optimizer(block: OptimizerBlock) -> Any:
    if not block.use:
        given = {
            name: value for name, value in block.model_dump().items() if value is not None or name == "lr"
        }
        return optimizer(**resolve_arguments(given, "optimizer"))
    factory = resolve(block.use, "optimizer")
    takes = signature_of(factory).parameters if callable(factory) else {}
    extras = block.model_fields_set & Recipe.model_fields.keys() - takes.keys()
    if extras and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
        repair = (
            "Replace `use` with `name`. It takes an optimizer's name such as adam, or {use: "
            "file.py:name} for a function that builds the optimizer from a learning rate."
        )
        raise UsageError(
            f"{HIDDEN_RATE}, so Onward can't apply this setting. {repair}", f"optimizer.{min(extras)}"
        )
    return call(block.use, block.model_dump(exclude_unset=True, exclude={"use"}), "optimizer")


@contextlib.contextmanager
def _within(block: str) -> Iterator[None]:
    """Makes the errors of a phase's loss and optimizer name the keys that the phase has them under."""
    try:
        yield
    except UsageError as error:
        if not error.key:
            raise
        raise UsageError(error.problem, f"{block}.{error.key}") from None

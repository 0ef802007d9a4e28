"""Builds the objects that a config describes."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onward.config.imports import resolve
from onward.config.runtime import Devices
from onward.config.schema import Code, Config, Data
from onward.data import readers
from onward.data.load import open_source
from onward.data.sources import Source
from onward.data.spec import Spec
from onward.data.split import split_source
from onward.data.streams import Stream
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError, brief
from onward.optim.optimizers import HIDDEN_RATE, optimizer
from onward.optim.settings import Recipe
from onward.train.callbacks import Callback
from onward.train.plan import EvalSet
from onward.trainer import Trainer
from onward.utils.seeding import seed_globals
from onward.utils.signatures import checked_arguments, named_parameters, requested, signature_of


def bind(reference: str, arguments: Mapping[str, Any], key: str, also: tuple[str, ...] = ()) -> Any:
    """The named object, with the config's arguments checked and attached."""
    target = resolve(reference, key)
    if not arguments:
        return target
    if not callable(target):
        raise UsageError(f"{reference} is {brief(target)}, which takes no arguments. Remove them.", key)
    values = {name: _argument(value, f"{key}.{name}") for name, value in arguments.items()}
    return functools.partial(target, **checked_arguments(target, values, key, also))


def _offer(target: Any, arguments: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    """`target` with those of `offered` that it names, and that the config doesn't give."""
    named = named_parameters(target).keys() if callable(target) else set()
    wanted = offered.keys() & named - arguments.keys()
    return functools.partial(target, **{name: offered[name] for name in wanted}) if wanted else target


def call(
    reference: str, arguments: Mapping[str, Any], key: str, also: tuple[str, ...] = (), **offered: Any
) -> Any:
    """What the named function returns, or the named object itself if it is no function."""
    target = _offer(bind(reference, arguments, key, also), arguments, offered)
    if not callable(target):
        return target
    requested(target, key, (), offered=())
    return target()


def _argument(value: Any, key: str) -> Any:
    """Inside arguments, `{use: name}` is that object, and `{use: name, ...}` is the result of calling it."""
    if isinstance(value, dict) and isinstance(value.get("use"), str):
        arguments = {name: item for name, item in value.items() if name != "use"}
        return call(value["use"], arguments, key) if arguments else resolve(value["use"], key)
    if isinstance(value, dict):
        return {name: _argument(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_argument(item, f"{key}.{index}") for index, item in enumerate(value)]
    return value


def build_function(code: Code, key: str, also: tuple[str, ...] = (), **offered: Any) -> Any:
    """A loss, a predict function or a callback. A class gets the arguments, and its instance is called."""
    if inspect.isclass(resolve(code.use, key)):
        return call(code.use, code.arguments, key, also, **offered)
    return _offer(bind(code.use, code.arguments, key, also), code.arguments, offered)


def _data_dir(config: Config) -> dict[str, str | Path]:
    folder = config.data.dir
    return {"data_dir": folder if "://" in folder else Path(folder)} if folder else {}


def _build_source(data: Data, key: str, config: Config) -> Source:
    if data.use is None:
        return readers.read(data.path, data.options, key)
    seed_globals(config.seed)  # For each set anew, so that it is the same whichever others are loaded.
    make = functools.partial(call, data.use, data.arguments, key, (), **_data_dir(config))
    label = f"the data from {data.use.rpartition('/')[2]}"
    made = make()
    return Stream(make, key, label, made) if isinstance(made, Iterator) else open_source(made, key, label)


def build_training_parts(config: Config) -> dict[str, Source]:
    """`train`, and the evaluation sets that are split from it."""
    whole = _build_source(config.data.train, "data.train", config)
    return split_source(whole, config.data.split, config.seed) if config.data.split else {"train": whole}


def build_eval_sets(config: Config, parts: Mapping[str, Source]) -> dict[str, EvalSet]:
    sources = {name: source for name, source in parts.items() if name != "train"}
    sources |= {n: _build_source(data, f"data.eval.{n}", config) for n, data in config.data.eval.items()}
    return {name: EvalSet(source, **config.eval.of(name).model_dump()) for name, source in sources.items()}


def build_stage(config: Config, role: str) -> Any:
    code = getattr(config.data, role)
    return code and build_function(code, f"data.{role}")


def build_callbacks(config: Config) -> list[Callback]:
    return [
        Callback(build_function(code, f"callbacks.{index}", ("every",), **_data_dir(config)), str(code.every))
        for index, code in enumerate(config.callbacks)
    ]


def build_optimizer(config: Config) -> Any:
    block = config.optimizer
    if block.use:
        factory = resolve(block.use, "optimizer")
        takes = signature_of(factory).parameters.values() if callable(factory) else ()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes):
            for key in sorted(block.model_fields_set & Recipe.model_fields.keys() - {p.name for p in takes}):
                repair = (
                    "Give `name` in place of `use`: adam, or {use: file.py:name} for a function of the rate."
                )
                raise UsageError(
                    f"{HIDDEN_RATE}, so Onward can't add this to it. {repair}", f"optimizer.{key}"
                )
        return call(block.use, block.model_dump(exclude_unset=True, exclude={"use"}), "optimizer")
    given = {name: value for name, value in block.model_dump().items() if value is not None or name == "lr"}
    return optimizer(**_argument(given, "optimizer"))


def build_trainer(
    config: Config, devices: Devices, spec: Spec, preprocess: Any, optimizer: Any = None
) -> Trainer:
    def constructor(code: Code | None, key: str) -> Any:
        return code and _offer(bind(code.use, code.arguments, key), code.arguments, {"spec": spec})

    model, state, context = (constructor(getattr(config, key), key) for key in ("model", "state", "context"))
    loss = build_function(config.loss, "loss")
    seed_globals(config.seed)
    settings = config.model_dump(include=set(TrainerSettings.model_fields))
    return Trainer(
        model,
        loss,
        optimizer,
        state=state,
        context=context,
        preprocess=preprocess,
        devices=devices,
        **settings,
    )

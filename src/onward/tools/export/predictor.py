"""The predict function as one artifact, with its weights inside and a batch of any size."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from onward.config.experiment import Experiment
from onward.data.fields import named_tuple
from onward.data.schema import Spec
from onward.engine.flops import live_inputs
from onward.errors import UsageError, listing
from onward.logs.formatting import format_amount
from onward.tools.export.metadata import METADATA_NAME, append_metadata, describe_predictor
from onward.train.classes import find_classifier
from onward.train.core import TrainerCore
from onward.train.inference import state_to_evaluate
from onward.utils.trees import Arrays, named_leaves

MAX_BYTES = 2_000_000_000  # The artifact's own format ends at 2 GiB.


def write_predictor(
    experiment: Experiment, core: TrainerCore, spec: Spec, platforms: Sequence[str], file: Path
) -> list[str]:
    """Returns what there is to say of it."""
    config = experiment.config
    size = sum(array.nbytes for array in core.state.weights().values())
    if size > MAX_BYTES:
        problem = f"The weights take {format_amount(size, 'B')}"
        limit = format_amount(MAX_BYTES, "B")
        raise UsageError(
            f"{problem}, but an exported predict function can hold at most {limit}. Use --what weights "
            "instead."
        )
    predictor = jax.jit(core.train_step.within(core.evaluator.predictor(experiment.predict_function())))
    state = state_to_evaluate(core, config.eval.ema).replace(optimizer={})

    def predict_with(as_batch: Callable[[Arrays], Any], fields: Arrays) -> Any:
        """Fields that no output depends on, such as the labels, need not be given."""
        rows = next(iter(fields.values())).shape[0]
        blanks = {name: jnp.zeros((rows, *field.shape), field.dtype) for name, field in spec.items()}
        outputs = predictor(state, as_batch(blanks | fields), core.context, 0)
        return outputs if isinstance(outputs, jax.Array) else named_leaves(outputs)

    # A run records its fields' names, and not whether they came in a dict or in a named tuple.
    predict = functools.partial(predict_with, _nested)
    try:
        used = _used(predict, spec)
    except Exception as error:
        predict = functools.partial(predict_with, _as_named_tuple)
        try:
            used = _used(predict, spec)
        except Exception:
            raise error from None
    try:
        exported = _export(predict, used, platforms, any_length=True)
    except Exception:
        exported = _export_at_one_width(predict, used, platforms)
    encoding = core.schema.encoding if core.schema else None
    classifier = None if config.predict else find_classifier(core, spec)
    outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    has_preprocess = config.data.preprocess is not None
    metadata = describe_predictor(encoding or {}, spec, classifier, outputs, has_preprocess)
    with file.open("wb") as stream:
        stream.write(exported.serialize())
        append_metadata(stream, metadata)
    (inputs,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    shown = listing((f"{name}: {form.str_short()}" for name, form in inputs.items()), 20)
    notes = [f"The exported function takes {{{shown}}}, and runs on {listing(exported.platforms)}."]
    if metadata["classes"] or metadata["table"] or metadata["images"]:
        notes.append(
            "For any class names, and for how to encode a table or an image, open it as a ZIP archive and "
            f"read {METADATA_NAME}."
        )
    if config.data.preprocess:
        notes.append(
            "The export doesn't include `preprocess`. Pass it arrays like those that `onward inspect` shows."
        )
    return notes


def _used(predict: Callable[[Arrays], Any], spec: Spec) -> Spec:
    forms = {name: jax.ShapeDtypeStruct((2, *spec[name].shape), spec[name].dtype) for name in sorted(spec)}
    jaxpr = jax.make_jaxpr(predict)(forms).jaxpr
    needs = dict(zip(forms, live_inputs(jaxpr), strict=True))
    # A ragged field and its mask share their length, so they come together.
    return {
        name: field
        for name, field in spec.items()
        if needs[name] or (field.ragged and needs.get(f"{name}_mask")) or not any(needs.values())
    }


def _export(predict: Callable[[Arrays], Any], spec: Spec, platforms: Sequence[str], any_length: bool) -> Any:
    scope = jax.export.SymbolicScope()
    forms = {}
    ragged = sorted({name.removesuffix("_mask") for name, field in spec.items() if field.ragged})
    for name, field in spec.items():
        sizes = ["batch", *map(str, field.shape)]
        if field.ragged and any_length:
            sizes[1] = f"length{ragged.index(name.removesuffix('_mask')) or ''}"
        forms[name] = jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(",".join(sizes), scope=scope), field.dtype
        )
    return jax.export.export(jax.jit(predict), platforms=platforms)(forms)


def _export_at_one_width(predict: Callable[[Arrays], Any], spec: Spec, platforms: Sequence[str]) -> Any:
    try:
        return _export(predict, spec, platforms, any_length=False)
    except Exception as error:
        error.add_note(
            f"Onward was exporting for {listing(platforms)}, with a symbolic batch size. Use x.shape[0] "
            "instead of len(x), remove any host callbacks, or choose a single --platform."
        )
        raise


def _as_named_tuple(fields: Mapping[str, Any]) -> Any:
    return named_tuple(tuple(fields), tuple(fields.values()))


def _nested(fields: Mapping[str, Any]) -> Any:
    """The batch whose leaves have these names."""
    if fields.keys() == {"value"}:
        return fields["value"]
    groups: dict[str, dict[str, Any]] = {}
    for name, rows in fields.items():
        outer, _, inner = name.partition("/")
        groups.setdefault(outer, {})[inner] = rows
    nest = {name: group[""] if "" in group else _nested(group) for name, group in groups.items()}
    places = [str(place) for place in range(len(nest))]
    return tuple(nest[place] for place in places) if nest.keys() == set(places) else nest

"""`model: hf://owner/name`: a model of Hugging Face Transformers, with a head that fits the data."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pydantic
from pydantic import Field

from onward.config.objects import Open
from onward.data.pipeline import Pipeline, Request
from onward.data.schema import Spec
from onward.errors import UsageError, suggest
from onward.utils.hub import from_pretrained, import_transformers
from onward.utils.trees import named_leaves

# The names of Transformers' pipelines, and the class that has each one's head.
_AUTO_CLASSES = {
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "image-classification": "AutoModelForImageClassification",
    "feature-extraction": "AutoModel",
}
MAX_CLASSES = 100_000
_EXAMPLES_AT_ONCE = 256
_LOADING_OPTIONS = ("attn_implementation",)  # A config takes these, but has no attribute of their name.


class Pretrained(Open):
    """Any other key replaces a value of the model's own config, such as `dropout`."""

    source: str = Field(
        description="A pretrained Transformers model: `hf://owner/name`, `hf://owner/name@revision`, or a "
        "folder that `save_pretrained` wrote. `model: hf://owner/name` is short for `model: {source: ...}`."
    )
    task: str | None = Field(
        None,
        description="The head to put on a pretrained model, such as `text-classification` or "
        "`image-classification`. It is sized from the data. By default, the model keeps its own head.",
    )
    trust_remote_code: bool = Field(
        False, description="Whether Python code that comes with a pretrained model may be run."
    )

    @pydantic.field_validator("task", mode="before")
    @classmethod
    def _check_task(cls, task: object) -> object:
        if task is not None and task not in tuple(_AUTO_CLASSES):
            raise UsageError(f"there is no task {task!r}. {suggest(task, _AUTO_CLASSES)}")
        return task

    @property
    def is_classifier(self) -> bool:
        return bool(self.task and self.task.endswith("classification"))


class Loaded(NamedTuple):
    """A pretrained model.

    Attributes:
        module: The PyTorch module, in float32.
        head: The submodules of a classifier that lie outside its backbone.
        missing: The weights of the backbone that the source lacks, and that are therefore random.
    """

    module: Any
    head: list[str]
    missing: list[str]


def with_numbered_classes(spec: Spec, target: str, pipeline: Pipeline) -> Spec:
    """Gives integer labels without names the classes from 0 up to the largest. It reads all examples."""
    field = spec.get(target)
    size = pipeline.source.size
    if not field or field.classes or field.dtype.kind not in "biu" or not size:
        return spec
    largest = 1
    for number, start in enumerate(range(0, size, _EXAMPLES_AT_ONCE)):
        request = Request(np.arange(start, min(start + _EXAMPLES_AT_ONCE, size)), number, epoch=0)
        largest = max(largest, int(named_leaves(pipeline(request).fields)[target].max()))
    if largest >= MAX_CLASSES:
        return spec
    return {**spec, target: dataclasses.replace(field, classes=tuple(map(str, range(largest + 1))))}


def load_pretrained(settings: Pretrained, spec: Spec, target: str) -> Loaded:
    """Loads the model. New weights are drawn from PyTorch's global generator.

    Args:
        settings: The config's `model` block.
        spec: The training data's fields.
        target: The field that has the labels.

    Raises:
        UsageError: The source can't be loaded, has no such setting, or the data doesn't show the classes.
    """
    library = import_transformers("a pretrained model", "model")

    def load(kind: Any, **options: Any) -> Any:
        return from_pretrained(kind, settings.source, "model", settings.trust_remote_code, **options)

    config = load(library.AutoConfig)
    for name in settings.arguments:
        if not hasattr(config, name) and name not in _LOADING_OPTIONS:
            known = [*Pretrained.model_fields, *config.to_dict()]
            problem = f"a {config.model_type} model has no such setting."
            raise UsageError(f"{problem} {suggest(name, known)}", f"model.{name}")
    changes = settings.arguments
    if settings.is_classifier:
        changes = _head_settings(settings, spec, target) | changes
        if getattr(config, "pad_token_id", 0) is None:  # A decoder finds the end of each text by it.
            end = config.eos_token_id
            changes.setdefault("pad_token_id", end[0] if isinstance(end, list) else end)
    module, report = load(
        _class_for(settings, config, library),
        dtype="float32",
        ignore_mismatched_sizes=settings.is_classifier,
        output_loading_info=True,
        **changes,
    )
    if module.main_input_name == "pixel_values":
        module.onward_image_processor = load(library.AutoImageProcessor)

    head = []
    if settings.is_classifier:
        children = module.named_children()
        head = [
            name for name, child in children if child is not module.base_model and list(child.parameters())
        ]
    new = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    missing = sorted(name.replace(".", "/") for name in new if name.partition(".")[0] not in head)
    return Loaded(module, head, missing)


def _class_for(settings: Pretrained, config: Any, library: Any) -> Any:
    if settings.task:
        return getattr(library, _AUTO_CLASSES[settings.task])
    [saved_as, *_] = config.architectures or [""]
    own_code = {code.rpartition(".")[2]: auto for auto, code in getattr(config, "auto_map", {}).items()}
    name = own_code.get(saved_as, saved_as) if settings.trust_remote_code else saved_as
    if not hasattr(library, name):
        raise UsageError(
            f"{settings.source} doesn't say which head it has. Add one of: {', '.join(_AUTO_CLASSES)}.",
            "model.task",
        )
    return getattr(library, name)


def _head_settings(settings: Pretrained, spec: Spec, target: str) -> dict[str, Any]:
    if settings.arguments.keys() & {"num_labels", "id2label"}:
        return {}
    field = spec.get(target)
    if field and field.classes:
        names = dict(enumerate(field.classes))
        return {"id2label": names, "label2id": {name: number for number, name in names.items()}}
    if field and not field.ragged and field.dtype.kind == "f":
        return {
            "num_labels": field.shape[-1] if field.shape else 1
        }  # Several labels, or a number to predict.
    raise UsageError(
        f"Onward can't tell from the training data's field {target!r} how many outputs the head "
        "needs. Add the number of classes, as in `num_labels: 3`.",
        "model.num_labels",
    )

"""A fine-tuned PyTorch model as a folder that Transformers loads, or its LoRA adapter as one for PEFT."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from onward.adapters import library_of
from onward.checkpoint.safetensors_files import write_safetensors
from onward.config.experiment import Experiment
from onward.data.text.encoding import is_of_text
from onward.data.text.tokenizer import load_tokenizer
from onward.engine.lora import TrainedAdapter
from onward.errors import UsageError
from onward.train.core import TrainerCore
from onward.train.inference import copy_model, state_to_evaluate
from onward.utils.hub import Repository, from_pretrained, import_transformers, quiet_transformers
from onward.version import __version__

CONTENTS_NAME = "onward.json"  # It lists the export's files, so that only those are ever overwritten.

_PEFT_PREFIX = "base_model.model."
# By the end of the name of a model's class.
_PEFT_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}
_PEFT_HEADS = ("classifier", "score")  # For a classifier, PEFT expects these among the saved modules.


def write_hub_folder(experiment: Experiment, core: TrainerCore, folder: Path) -> list[str]:
    """Writes the whole model, with any LoRA factors merged in. Returns what there is to say of it."""
    module = _module_of(experiment, core)
    if not hasattr(module, "save_pretrained"):
        raise UsageError(
            f"--what hub needs a model of Hugging Face Transformers, but this one is a "
            f"{type(module).__name__}. Use --what weights instead."
        )
    with quiet_transformers():
        module.save_pretrained(folder)
    _finish(experiment, core, module, folder)
    return [f"Load it with transformers.{type(module).__name__}.from_pretrained."]


def write_adapter_folder(experiment: Experiment, core: TrainerCore, folder: Path) -> list[str]:
    """Writes the LoRA factors, and whatever else was trained. Returns what there is to say of it."""
    config = experiment.config
    lora = core.train_step.objective.model.lora
    if lora is None:
        raise UsageError("--what adapter needs a run that has `lora`. For the whole model, use --what hub.")
    module = _module_of(experiment, core)
    if not library_of(module).__name__.endswith(".pytorch") or isinstance(module, dict):
        raise UsageError(
            "--what adapter needs a PyTorch module, because PEFT loads no other kind of model. To get the "
            "weights with LoRA merged in, use --what weights."
        )
    adapter = lora.trained_adapter(state_to_evaluate(core, config.eval.ema))
    task = next((task for end, task in _PEFT_TASKS.items() if type(module).__name__.endswith(end)), None)
    layers = _adapted_layers(module, adapter)
    saved = _saved_modules(module, adapter, layers, is_classifier=task in ("SEQ_CLS", "TOKEN_CLS"))
    pretrained = config.model.pretrained
    base = Repository.at(pretrained.source, "model") if pretrained else None
    settings = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base.name if base else getattr(module, "name_or_path", None),
        "revision": base.revision if base else None,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": _targets(module, layers),
        "modules_to_save": saved or None,
        "fan_in_fan_out": any(type(layer).__name__ == "Conv1D" for layer in layers.values()),
        "inference_mode": True,
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    write_safetensors(folder / "adapter_model.safetensors", _adapter_arrays(module, adapter, layers, saved))
    _finish(experiment, core, module, folder)

    notes = ["Load it with peft.PeftModel.from_pretrained(base_model, folder)."]
    if pretrained and pretrained.is_classifier:
        labels = module.config.num_labels
        notes.append(f"Load the base model with num_labels={labels}. {CONTENTS_NAME} has the class names.")
    if config.warm_start:
        notes.append(
            "The run had a warm start, so the adapter fits only a base model that has those weights."
        )
    if config.precision.frozen:
        notes.append(
            "The frozen weights were rounded to 16 bits. Round the base model alike for equal logits."
        )
    return notes


def is_an_export(folder: Path) -> bool:
    """Returns whether one of the functions above wrote this folder, and nothing has been added to it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / CONTENTS_NAME).read_bytes())["files"]
        return set(_files_in(folder)) <= {*listed, CONTENTS_NAME}
    return False


def _module_of(experiment: Experiment, core: TrainerCore) -> Any:
    return copy_model(core, experiment.config.eval.ema)


def _finish(experiment: Experiment, core: TrainerCore, module: Any, folder: Path) -> None:
    """Adds what turns inputs into the model's, and the list of contents."""
    encoding = (core.schema.encoding if core.schema else None) or {}
    pretrained = experiment.config.model.pretrained
    processor = getattr(module, "onward_image_processor", None)
    if is_of_text(encoding):
        processor = load_tokenizer(encoding)
    elif pretrained and module.main_input_name == "input_ids":  # The data came as token ids.
        library = import_transformers("a pretrained model", "model")
        with contextlib.suppress(UsageError):  # The source may have no tokenizer.
            source = pretrained.source
            processor = from_pretrained(library.AutoTokenizer, source, "model", pretrained.trust_remote_code)
    if processor is not None:
        processor.save_pretrained(folder)
    labels = module.config.id2label if pretrained and pretrained.is_classifier else None
    contents = {"onward": __version__, "step": core.step, "id2label": labels, "files": _files_in(folder)}
    (folder / CONTENTS_NAME).write_text(json.dumps(contents, indent=2) + "\n")


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _adapted_layers(module: Any, adapter: TrainedAdapter) -> dict[str, Any]:
    """The layers by PyTorch's names for them."""
    layers = {}
    for kernel in adapter.factors:
        path, _, leaf = kernel.replace("/", ".").rpartition(".")
        layers[path] = module.get_submodule(path)
        if leaf != "weight" or getattr(layers[path], "transposed", False) or not path:
            raise UsageError(
                f"PEFT has no adapter for {kernel}, which isn't the weight of a dense or convolution layer "
                "inside the model. Use --what weights or --what hub, which merge it in."
            )
    return layers


def _targets(module: Any, layers: Collection[str]) -> list[str]:
    """The ends of the layers' paths, such as `q_proj`, if those select no other layer."""
    ends = {path.rpartition(".")[2] for path in layers}
    selected = [path for path, _ in module.named_modules() if path.rpartition(".")[2] in ends]
    return sorted(ends if len(selected) == len(layers) else layers)


def _saved_modules(
    module: Any, adapter: TrainedAdapter, layers: Collection[str], is_classifier: bool
) -> list[str]:
    """The submodules that PEFT replaces as a whole, because some of their arrays were trained in full."""
    paths = {name.replace("/", ".").rpartition(".")[0] for name in adapter.weights}
    if is_classifier:
        paths |= {name for name, _ in module.named_children() if name in _PEFT_HEADS}
    outermost = sorted(path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths))
    clashes = [
        path for path in outermost for layer in layers if not path or f"{layer}.".startswith(f"{path}.")
    ]
    if clashes:
        raise UsageError(
            f"PEFT can't both adapt and replace {clashes[0] or 'the model'}, which has LoRA factors as well "
            "as weights that were trained in full. Use --what hub instead."
        )
    return outermost


def _adapter_arrays(
    module: Any, adapter: TrainedAdapter, layers: dict[str, Any], saved: list[str]
) -> dict[str, np.ndarray]:
    from onward.adapters.pytorch.tensors import to_numpy

    arrays = {}
    for (path, layer), (a, b) in zip(layers.items(), adapter.factors.values(), strict=True):
        window = tuple(layer.weight.shape[2:])  # A convolution's A has its window, and its B is 1 x 1.
        arrays[f"{path}.lora_A.weight"] = a.reshape(adapter.rank, -1, *window)
        arrays[f"{path}.lora_B.weight"] = b.reshape(*b.shape, *[1] * len(window))
    for path in saved:
        for name, tensor in module.get_submodule(path).state_dict().items():
            arrays[f"{path}.{name}"] = to_numpy(tensor)
    return {_PEFT_PREFIX + name: array for name, array in arrays.items()}

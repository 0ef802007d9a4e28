"""How a built-in loss calls a model of Hugging Face Transformers."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

from onward.adapters.pytorch.proxy import ModuleProxy, module_of
from onward.adapters.pytorch.tensors import torch_dtype
from onward.errors import UsageError
from onward.utils.signatures import named_parameters
from onward.utils.trees import Arrays


def is_transformer(model: object) -> bool:
    """Returns whether a module, or the proxy for one, belongs to Transformers. It imports nothing."""
    module = module_of(model) if isinstance(model, ModuleProxy) else model
    names = {kind.__name__ for kind in type(module).__mro__}
    return not names.isdisjoint(("PreTrainedModel", "PeftModel"))


def call_transformer(model: ModuleProxy, inputs: jax.Array, about: Arrays) -> Any:
    """Calls the model with its own names for the inputs, the padding mask and the packing.

    Args:
        model: The model.
        inputs: Its main input, such as token ids.
        about: Any of `mask`, `segments` and `positions`.

    Raises:
        UsageError: The rows are packed, and the model can't keep their examples apart.
    """
    config = model.config
    arguments = {}
    if "segments" in about:
        arguments = _packing(model, about["segments"], about["positions"])
    elif "mask" in about:
        arguments["attention_mask"] = about["mask"]
        pad_token = getattr(config, "pad_token_id", None)
        # Onward pads with 0, but a classifier on a decoder finds each text's end by the model's own token.
        if pad_token is not None and model.main_input_name == "input_ids":
            inputs = jnp.where(about["mask"], inputs, pad_token)
    if model.main_input_name == "pixel_values" and inputs.dtype == jnp.uint8:
        inputs = _pixel_values(model, inputs)
    return model(**{model.main_input_name: inputs}, **arguments)


def _pixel_values(model: ModuleProxy, images: jax.Array) -> jax.Array:
    """Prepares images from Onward's readers as the model's own image processor would, but for their size."""
    processor = getattr(module_of(model), "onward_image_processor", None)
    if processor is None:
        raise UsageError(
            "the images are bytes, but a Transformers model takes normalized floats with the channels first. "
            "Convert them in `preprocess`, or name the model in a config, as in `model: hf://owner/name`.",
            "model",
        )
    values = images * processor.rescale_factor if processor.do_rescale else images.astype(float)
    if processor.do_normalize:
        values = (values - jnp.asarray(processor.image_mean)) / jnp.asarray(processor.image_std)
    return jnp.moveaxis(values, -1, 1)


def _packing(model: ModuleProxy, segments: jax.Array, positions: jax.Array) -> Arrays:
    module = module_of(model)
    base = module.get_base_model() if hasattr(module, "get_base_model") else module
    is_decoder = base.can_generate() and not base.config.is_encoder_decoder
    if not is_decoder or "position_ids" not in named_parameters(base.forward):
        raise UsageError(
            f"{type(base).__name__} can't keep the examples of a packed row apart. Only causal language "
            "models that take position_ids can. Remove `pack`.",
            "model",
        )
    if (getattr(base.config, "sliding_window", None) or jnp.inf) < segments.shape[1]:
        # A ready mask would override the window. Such models start a segment wherever a position is 0.
        return {"position_ids": positions}
    is_visible = (segments[:, :, None] == segments[:, None, :]) & jnp.tri(segments.shape[1], dtype=bool)
    dtype = model.get_input_embeddings().weight.dtype
    # Every kind of attention understands a mask that is added to its scores.
    bias = jnp.where(is_visible, 0, torch.finfo(torch_dtype(dtype)).min).astype(dtype)
    return {"position_ids": positions, "attention_mask": bias[:, None]}

"""Generates text from the current weights, with the model's own `generate` and its key-value cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward.data.sources import ID, Encoding, Source
from onward.data.text.encoding import is_of_text
from onward.data.text.tokenizer import end_token_ids, saved_tokenizer
from onward.errors import UsageError, brief, suggest
from onward.metrics import named_results
from onward.train.core import TrainerCore
from onward.train.settings import GenerateSettings, Generating
from onward.utils.hub import import_transformers, quiet_transformers
from onward.utils.seeding import borrowed_globals
from onward.utils.signatures import function_name

# Each of these changes what `generate` returns, or has a counterpart among Onward's own settings.
_REFUSED_OPTIONS = ("num_return_sequences", "return_dict_in_generate", "max_length")


def exact_match(predictions: list[str], references: list[str]) -> float:
    """The share of the texts that equal their reference, apart from white space at their ends."""
    pairs = zip(predictions, references, strict=True)
    return float(np.mean([one.strip() == other.strip() for one, other in pairs]))


class Prompts(NamedTuple):
    """The beginnings to continue, and for each its text, its expected answer, and its id if it has one."""

    encoding: Encoding
    tokens: list[np.ndarray]
    texts: list[str]
    references: list[str]
    ids: list[str]
    notes: list[str]


def generates_text(core: TrainerCore) -> bool:
    """Tells whether the trainer has trained a language model on text, so that it predicts by generating."""
    return _is_language_model(core) and _has_prompts(core.schema.encoding if core.schema else None)


def _has_prompts(encoding: Encoding | None) -> bool:
    return is_of_text(encoding) and not encoding["targets"]


def read_prompts(
    core: TrainerCore, source: Source, settings: Generating, limit: int | None = None
) -> Prompts:
    """Takes the first examples of a dataset as prompts, once it is clear that the model can continue them."""
    _check_can_generate(core, settings)
    encoding = (core.schema.encoding if core.schema else None) or source.own_encoding()
    if encoding is None or not _has_prompts(encoding):
        raise UsageError(
            "generating needs texts or chats that are read with a `tokenizer`, and that have no `target`. "
            "Add `tokenizer` to the training data.",
            "generate",
        )
    data = source.encoded(encoding, labelled=False)
    examples = data.examples(np.arange(len(data))[:limit])
    if any("prompt" not in example for example in examples):
        raise source.error("has no texts to continue. Give a JSON Lines, Parquet or CSV file, or strings.")
    return Prompts(
        encoding,
        tokens=[np.asarray(example["x"]) for example in examples],
        texts=[str(example["prompt"]) for example in examples],
        references=[str(example["reference"]) for example in examples],
        ids=[str(example[ID]) for example in examples if ID in example],
        notes=data.notes,
    )


def _is_language_model(core: TrainerCore) -> bool:
    module: Any = getattr(core.train_step.objective.model.adapter, "template", None)
    return hasattr(module, "can_generate") and module.can_generate() and not module.config.is_encoder_decoder


def _check_can_generate(core: TrainerCore, settings: Generating) -> None:
    """Raises a `UsageError` unless Transformers can generate with this model and these options."""
    if not _is_language_model(core):
        raise UsageError(
            "generating text needs a causal language model of Transformers, such as Llama or GPT-2. For "
            "another model, write your own sampling loop in a callback.",
            "generate",
        )
    options = settings.model_extra or {}
    make_config = import_transformers("generating text", "generate").GenerationConfig
    known = make_config().to_dict().keys() - set(_REFUSED_OPTIONS)
    for name in options.keys() - known:
        names = [*type(settings).model_fields, *known]
        raise UsageError(f"unknown key. {suggest(name, names)}", f"generate.{name}")
    if options.keys() & {"temperature", "top_k", "top_p"} and not options.get("do_sample"):
        raise UsageError(
            "temperature, top_k and top_p only apply to sampling. Set do_sample too.", "generate"
        )


def generate(
    module: Any,
    prompts: Prompts,
    settings: Generating,
    seed: int,
    before_batch: Callable[[int], None] = lambda done: None,
) -> list[str]:
    """Returns the continuation of each prompt, without its end token. It is greedy unless told otherwise."""
    import torch

    ends = end_token_ids(prompts.encoding)
    tokenizer = saved_tokenizer(prompts.encoding).native
    padding = ends[0] if ends else 0
    options = {"do_sample": False, "use_cache": True, "eos_token_id": ends or None, "pad_token_id": padding}
    options |= settings.model_extra or {}
    room = getattr(module.config, "max_position_embeddings", None) or np.inf
    texts = [""] * len(prompts.tokens)
    # Prompts of a similar length need little padding.
    order = sorted(range(len(texts)), key=lambda row: len(prompts.tokens[row]))
    order = [row for row in order if len(prompts.tokens[row])]
    for start in range(0, len(order), settings.batch_size):
        before_batch(start)
        rows = order[start : start + settings.batch_size]
        tokens, mask = _padded_left([prompts.tokens[row] for row in rows], padding)
        limit = int(max(1, min(settings.max_new_tokens, room - tokens.shape[1])))
        with borrowed_globals(seed, "generate", start), quiet_transformers():
            inputs = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}
            continued = module.generate(**inputs, max_new_tokens=limit, **options)
        for row, new in zip(rows, continued[:, tokens.shape[1] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(new) if token in ends), len(new))
            texts[row] = tokenizer.decode(new[:end], skip_special_tokens=True)
    return texts


def _padded_left(rows: Sequence[np.ndarray], padding: int) -> tuple[np.ndarray, np.ndarray]:
    width = max(map(len, rows))
    mask = np.arange(width) >= np.array([[width - len(row)] for row in rows])
    tokens = np.full(mask.shape, padding, np.int64)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask.astype(np.int64)


def score(settings: GenerateSettings, texts: list[str], prompts: Prompts) -> dict[str, float]:
    """Returns the metrics by name, over the prompts that have an expected answer."""
    predictions = [text for text, reference in zip(texts, prompts.references, strict=True) if reference]
    references = [reference for reference in prompts.references if reference]
    results: dict[str, float] = {}
    for given in settings.metrics:
        metric = exact_match if given == "exact_match" else given
        name = function_name(metric)
        result = metric(list(predictions), list(references))
        named = named_results(name, result)
        if not named or any(np.size(value) != 1 for value in named.values()):
            problem = f"{name} returned {brief(result)}."
            raise UsageError(f"{problem} Return a number, or a dict of numbers.", "generate.metrics")
        results |= {key: float(value) for key, value in named.items()}
    return results


def prompts_to_log(core: TrainerCore, source: Source, settings: GenerateSettings) -> Prompts:
    """Takes as many prompts from an evaluation dataset as the samples and the metrics need."""
    count = max(settings.samples, settings.max_examples if settings.metrics else 0)
    prompts = read_prompts(core, source, settings, count)
    if settings.metrics and not any(prompts.references):
        raise source.error(
            "has no expected answers, which the metrics under `generate` need. Use chats that end with the "
            "assistant's turn, or prompts with completions."
        )
    return prompts


def show(texts: list[str], prompts: Prompts, count: int) -> str:
    """The first prompts, each with its generated and its expected answer, for a person to read."""
    blocks = []
    for prompt, text, reference in zip(prompts.texts[:count], texts, prompts.references, strict=False):
        lines = [f"Prompt: {prompt}", f"Generated: {text}"]
        if reference:
            lines.append(f"Expected: {reference}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)

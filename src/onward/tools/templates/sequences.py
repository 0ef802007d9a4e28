"""The template for sequences of features or of token ids: a 1D convolutional network."""

import math
from pathlib import Path

import numpy as np

from onward.data.fields import Ragged
from onward.data.readers.numpy_files import save_data
from onward.data.sources import ArraySource
from onward.errors import UsageError
from onward.tools.templates.arrays import Arrays, Field, shape_of, values_of
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.literals import quoted, scale_of
from onward.tools.templates.project import fill
from onward.tools.templates.recipe import Budget, Recipe, Setting
from onward.tools.templates.targets import MASKED_CALL

_BUDGET = Budget(max_batch_size=64, epochs=25, max_epochs=30)
_MAX_VOCABULARY = 500_000
_POSITIONS_SAMPLED = 200_000
_FEW_POSITIONS = 50_000  # With fewer, compiling for several lengths takes longer than the padding does.
_DEPTHS = (2, 8)  # These are the smallest and the largest number of blocks.


def write_sample(folder: Path) -> tuple[Path, str | None]:
    """Writes pen strokes of different lengths, which turn left, go straight or turn right."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    strokes = []
    for label in labels:
        length = rng.integers(8, 21)
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0.2 * (1 - label), 0.1, length))
        strokes.append(np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32))
    path = folder / "strokes.npz"
    save_data(path, {"x": strokes, "y": labels})
    return path, None


def suits(dataset: Dataset) -> bool:
    return isinstance(dataset.source, ArraySource)


def design(dataset: Dataset) -> Recipe:
    arrays = Arrays(dataset)
    shape = shape_of(arrays.inputs)
    if len(shape) > 2:
        problem = f"each example of {arrays.inputs_name!r} has {len(shape)} axes."
        repair = (
            "A sequence has the shape (length,) or (length, features). For images, use --template images."
        )
        raise UsageError(f"{problem} {repair}", KEY)
    lengths = _lengths(arrays.inputs)
    embedding = _embedding(dataset, arrays, lengths)
    padded, mask_fields = _use_mask(dataset, arrays)

    if _has_label_per_position(arrays, lengths):
        target = arrays.preparation.dense_target(
            dataset, arrays.subject, values_of(arrays.labels), MASKED_CALL
        )
        dataset.notes.append("The model predicts a class at each position.")
        padded.append(arrays.target_name)
    else:
        target = arrays.example_target(MASKED_CALL)
    arrays.finish(also_used=mask_fields)

    network = fill(
        "sequence_net.py",
        embedding=embedding,
        pooled_width="width" if target.is_dense else "2 * width + 1",
        pooling="" if target.is_dense else fill("pooling.py"),
        outputs=target.outputs,
        rescale=target.rescale,
    )
    depth = int(np.clip(math.ceil(math.log2(max(np.median(lengths), 1))), *_DEPTHS))
    arguments = [
        Setting("width", 64, "The number of channels in each block."),
        Setting("depth", depth, "The number of blocks."),
        Setting("dropout", 0.1),
    ]
    loading = [Setting("ragged", padded, "These fields may vary in length. Onward pads them.")]
    if lengths.min() < lengths.max():
        buckets = 1 if len(lengths) * lengths.max() < _FEW_POSITIONS else 4
        loading.append(Setting("buckets", buckets, "The number of padded lengths. Each is compiled once."))
    prepare = arrays.preparation.code()
    return Recipe(network, arguments, target, len(lengths), _BUDGET, loading=loading, prepare=prepare)


def _lengths(field: Field) -> np.ndarray:
    return field.lengths if isinstance(field, Ragged) else np.full(len(field), field.shape[1])


def _embedding(dataset: Dataset, arrays: Arrays, lengths: np.ndarray) -> str:
    """Returns the code that turns each position into a vector, and notes how the inputs are understood."""
    shape = shape_of(arrays.inputs)
    values = values_of(arrays.inputs).reshape(lengths.sum(), -1)
    span = f"{lengths.min():,} to {lengths.max():,}" if lengths.min() < lengths.max() else f"{lengths[0]:,}"
    found = f"The field {arrays.inputs_name!r} has sequences of length {span}"
    if len(shape) == 1 and values.dtype.kind in "iu" and values.min() >= 0 and values.max() < _MAX_VOCABULARY:
        hint = "If they are measurements and not ids, save them as floats."
        dataset.notes.append(f"{found}, with token ids up to {values.max():,}. {hint}")
        return fill("token_embedding.py", size=int(values.max()) + 1)
    features = values.shape[1]
    dataset.notes.append(
        f"{found}, with {features:,} {'feature' if features == 1 else 'features'} per position."
    )
    # A regular stride could meet the same position of every sequence.
    if len(values) > _POSITIONS_SAMPLED:
        values = values[np.sort(np.random.default_rng(0).integers(len(values), size=_POSITIONS_SAMPLED))]
    return fill("feature_embedding.py", features=features, **scale_of(values))


def _use_mask(dataset: Dataset, arrays: Arrays) -> tuple[list[str], list[str]]:
    """Chooses `x_mask`. Data that is already padded may say which positions are real.

    Returns:
        The fields that Onward must pad, and the fields that the mask is made from.
    """
    name = arrays.inputs_name
    inputs = arrays.preparation.inputs
    inputs["x_mask"] = f"batch[{quoted(f'{name}_mask')}]"
    others = {other: rows for other, rows in arrays.fields.items() if other != arrays.target_name}
    for other, rows in others.items():
        if (
            other in (f"{name}_mask", "attention_mask", "mask")
            and shape_of(rows) == shape_of(arrays.inputs)[:1]
        ):
            inputs["x_mask"] = f"batch[{quoted(other)}]"
            padded = [name] if other == f"{name}_mask" else [name, other]
        elif (
            other in ("length", "lengths") and shape_of(rows) == () and isinstance(arrays.inputs, np.ndarray)
        ):
            inputs["x_mask"] = f'np.arange({inputs["x"]}.shape[1]) < batch["{other}"][:, None]'
            padded = [name]
        else:
            continue
        dataset.notes.append(f"The field {other!r} tells the real positions from the padding.")
        return padded, [other]
    return [name], []


def _has_label_per_position(arrays: Arrays, lengths: np.ndarray) -> bool:
    labels = arrays.labels
    return len(shape_of(labels)) == 1 and lengths.max() > 1 and np.array_equal(_lengths(labels), lengths)

"""Keras's augmentation layers as functions of `(batch, rng)`.

A layer draws from generators that have a position. Here they are set from `rng` for each call, so that a
batch is the same wherever and whenever it is made.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onward.data.fields import by_field, field_name
from onward.data.sources import LABEL_NAMES, SAMPLE_WEIGHT, Encoding, Source
from onward.errors import UsageError, listing
from onward.utils.trees import Arrays, PyTree

_IMAGES = "x"
_MIXING_LAYERS = ("MixUp", "CutMix", "Mosaic")  # These blend the labels of several examples.
_SCALING_LAYERS = ("Rescaling", "Normalization")
_HUGE_LAYERS = ("AugMix", "Equalization", "RandAugment")  # These unroll long loops.


def is_layer(thing: object) -> bool:
    """Tells whether this is a Keras layer or the class of one, without importing Keras."""
    keras = sys.modules.get("keras")
    kind = thing if isinstance(thing, type) else type(thing)
    return keras is not None and issubclass(kind, keras.layers.Layer)


def layers_in(layer: Any) -> list[Any]:
    """Returns the layers of a `Sequential` or a `Pipeline` in order, or else the layer itself."""
    if not _is_one_of(layer, "Sequential", "Pipeline"):
        return [layer]
    return [inner for child in layer.layers for inner in layers_in(child)]


def _is_one_of(layer: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(layer).__mro__)


def _check_layer(layer: Any, key: str) -> None:
    import keras

    if isinstance(layer, type):
        raise UsageError(f"{layer.__name__} is a class. Pass an instance, {layer.__name__}().", key)
    name = type(layer).__name__
    backend = keras.backend.backend()
    if backend != "jax":
        problem = f"Keras uses its {backend} backend, but {name} must run on JAX."
        raise UsageError(f"{problem} Set KERAS_BACKEND=jax before you import Keras.", key)
    if _is_one_of(layer, *_SCALING_LAYERS):
        problem = f"{name} would change only the training data, and not the evaluation data."
        raise UsageError(f"{problem} Move it into the model, or scale the images in `preprocess`.", key)
    if _is_one_of(layer, *_HUGE_LAYERS):
        problem = f"Keras's {name} is too slow on JAX: it takes over a minute to compile."
        raise UsageError(f"{problem} List layers such as RandomColorJitter and RandomRotation instead.", key)
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        problem = f"{name} must get images of shape (height, width, channels)."
        raise UsageError(f"{problem} Remove its `data_format`, and transpose them in the model.", key)


def count_classes(source: Source, encoding: Encoding | None) -> int | None:
    """Returns the number of classes, or None if only decoding every example could tell it."""
    if encoding and encoding.get("classes"):
        return len(encoding["classes"])
    count = 0
    # A rare class may be in none of the training rows.
    for whole, _ in source.origins(lambda: np.arange(len(source))):
        encoded = whole.encoded(encoding)
        fields = by_field(encoded.columns(np.array([0])))
        if not any(_is_class_number(fields[name]) for name in LABEL_NAMES if name in fields):
            return None
        count = max(count, int(encoded.labels().max()) + 1)
    return count


def _is_class_number(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind in "biu"


class Augmentation:
    """Applies one layer to the images in `x`, and to the masks and labels that must follow them.

    Args:
        layer: The Keras layer.
        key: The setting that it was given as.
        classes: The number of classes, which a layer that blends labels needs.

    Attributes:
        arguments: The layer's arguments, by which a resumed run notices a change.
    """

    def __init__(self, layer: Any, key: str, classes: int | None = None) -> None:
        import keras

        _check_layer(layer, key)
        self.__name__ = type(layer).__name__
        # A layer makes up a name, and some a seed, which would differ at the next start.
        config = {name: value for name, value in layer.get_config().items() if name not in ("name", "seed")}
        self.arguments = keras.saving.serialize_keras_object(config)
        self._layer = layer
        self._key = key
        self._classes = classes
        self._apply: Callable[..., Arrays] = jax.jit(self._augment)

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras's own pickle goes through a model file, and can't find a class that isn't registered.
        return _rebuild, (type(self._layer), self.arguments, self._key, self._classes)

    @property
    def mixes_examples(self) -> bool:
        return _is_one_of(self._layer, *_MIXING_LAYERS)

    def with_classes(self, classes: int | None) -> "Augmentation":
        return Augmentation(self._layer, self._key, classes)

    def __call__(self, batch: PyTree, rng: np.random.Generator) -> PyTree:
        fields = by_field(batch)
        images = self._images_in(fields)
        masks = self._masks_in(fields)
        labels = self._labels_in(fields, masks)
        seed = rng.integers(2**32, size=2, dtype=np.uint32)
        arguments: Any = (seed, images, masks, labels)
        with _on_the_cpu():
            try:
                changed = self._apply(*arguments)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # The layer can't be compiled.
                self._apply = self._augment
                changed = self._apply(*arguments)
        changed = jax.device_get(changed)
        return jax.tree.map_with_path(lambda path, rows: changed.get(field_name(path), rows), batch)

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self.__name__} {problem}", self._key)

    @property
    def _is_for_images(self) -> bool:
        return hasattr(self._layer, "transform_images")

    def _images_in(self, fields: dict[str, Any]) -> np.ndarray:
        if _IMAGES not in fields:
            raise self._error(
                f"changes the field `x`, but the batch has {listing(fields)}. Rename it in `preprocess`."
            )
        images = np.asarray(fields[_IMAGES])
        if self._is_for_images and images.ndim not in (3, 4):
            raise self._error(
                f"needs images of shape (height, width) or (height, width, channels), but `x` has the shape "
                f"{images.shape[1:]}. Reshape it in `preprocess`."
            )
        self._check_value_range(images)
        return images

    def _check_value_range(self, images: np.ndarray) -> None:
        """A layer clips the pixels to its range, which would ruin images that are already normalized."""
        value_range = getattr(self._layer, "value_range", None)
        if value_range is None:
            return
        low, high = value_range
        span = high - low
        darkest = float(images.min())
        brightest = float(images.max())
        is_outside = darkest < low - span / 2 or brightest > high + span / 2
        is_scaled_down = images.dtype.kind == "f" and span > 32 and 0 < brightest - darkest < span / 32
        if is_outside or is_scaled_down:
            raise self._error(
                f"expects pixels from {low:g} to {high:g}, but got {darkest:.3g} to {brightest:.3g}. If "
                "`preprocess` normalizes them, list the word `preprocess` after this layer in `transform`, "
                "so that it runs later. Otherwise set the layer's `value_range`."
            )

    def _masks_in(self, fields: dict[str, Any]) -> dict[str, np.ndarray]:
        """Returns the other fields that have a value for each pixel."""
        if not self._is_for_images:
            return {}
        pixels = fields[_IMAGES].shape[:3]
        masks = {
            name: rows
            for name, rows in fields.items()
            if name != _IMAGES and np.ndim(rows) in (3, 4) and rows.shape[:3] == pixels
        }
        if masks and _is_one_of(self._layer, "MixUp"):
            raise self._error(f"can't blend the masks in {listing(masks)}. Use CutMix instead.")
        return masks

    def _labels_in(self, fields: dict[str, Any], masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the fields that are blended like the images, with class numbers made one-hot."""
        if not self.mixes_examples:
            return {}
        labels = {}
        for name in (*LABEL_NAMES, SAMPLE_WEIGHT):
            if name not in fields or name in masks:
                continue
            rows = np.asarray(fields[name])
            if name != SAMPLE_WEIGHT and _is_class_number(rows):
                rows = self._one_hot(rows, name)
            labels[name] = rows.astype(np.float32)
        return labels

    def _one_hot(self, numbers: np.ndarray, name: str) -> np.ndarray:
        repair = f"Make `{name}` one-hot in a function that comes before it in `transform`."
        if self._classes is None:
            raise self._error(f"blends the labels, but the data doesn't tell its number of classes. {repair}")
        strays = numbers[(numbers < 0) | (numbers >= self._classes)]
        if len(strays):
            raise self._error(f"can't blend the label {strays[0]} of {self._classes} classes. {repair}")
        return np.asarray(numbers[:, None] == np.arange(self._classes))

    def _augment(self, seed: jax.Array, images: jax.Array, masks: Arrays, labels: Arrays) -> Arrays:
        """Returns the changed fields. Images and masks keep their types, which evaluation data has too."""
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if not self._is_for_images:
            with self._drawing_from(key):
                outputs = self._layer(images.astype(jnp.float32), training=True)
            return {_IMAGES: _as_type(outputs, images.dtype)}
        pixels = {_IMAGES: images} | masks
        planes = {
            name: rows.reshape(*rows.shape[:3], -1).astype(jnp.float32) for name, rows in pixels.items()
        }
        if self._crops_at_random(images):
            changed = jax.vmap(self._crop)(jax.random.split(key, len(images)), planes)
        else:
            changed = self._transform(key, planes, labels)
        for name, original in pixels.items():
            rows = changed[name] if original.ndim == 4 else changed[name][..., 0]
            changed[name] = _as_type(rows, original.dtype)
        return changed

    def _transform(self, key: jax.Array, planes: Arrays, labels: Arrays) -> Arrays:
        layer = self._layer
        images = planes[_IMAGES]
        with self._drawing_from(key), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # MixUp asks for int64.
            choice = layer.get_random_transformation(images, training=True)
            changed = {_IMAGES: layer.transform_images(images, choice, training=True)}
            for name in sorted(planes.keys() - {_IMAGES}):
                changed[name] = self._move_mask(planes[name], choice, images.shape[-1])
            for name, rows in labels.items():
                blended = layer.transform_labels(rows.reshape(len(rows), -1), choice, training=True)
                changed[name] = blended.reshape(rows.shape).astype(jnp.float32)
        return changed

    def _move_mask(self, mask: jax.Array, choice: Any, channels: int) -> jax.Array:
        layer = self._layer
        # Keras fills an uncovered corner of a mask with the images' colour, which would be read as a class.
        fill = layer.fill_value if getattr(layer, "fill_mode", None) == "constant" else 0
        moved = []
        for plane in jnp.split(mask + fill, mask.shape[-1], axis=-1):
            if self.mixes_examples:  # CutMix's rectangles have as many channels as the images.
                plane = plane.repeat(channels, axis=-1)
            moved.append(layer.transform_segmentation_masks(plane, choice, training=True)[..., :1])
        return jnp.concatenate(moved, axis=-1) - fill

    def _crops_at_random(self, images: jax.Array) -> bool:
        layer = self._layer
        return (
            _is_one_of(layer, "RandomCrop")
            and images.shape[1] >= layer.height
            and images.shape[2] >= layer.width
        )

    def _crop(self, key: jax.Array, planes: Arrays) -> Arrays:
        """Crops one example. Keras's own crop can't be compiled, and has one position for a whole batch."""
        size = (self._layer.height, self._layer.width)
        room = np.subtract(planes[_IMAGES].shape[:2], size)
        top, left = jax.random.randint(key, (2,), 0, room + 1)
        return {
            name: jax.lax.dynamic_slice(plane, (top, left, jnp.zeros_like(top)), (*size, plane.shape[-1]))
            for name, plane in planes.items()
        }

    def _drawing_from(self, key: jax.Array) -> Any:
        """Returns a context in which the layer's generators start from `key`, and keep no position."""
        import keras

        generators = [each for each in self._layer.variables if each.name == "seed_generator_state"]
        states = jax.random.bits(key, (len(generators), 2), jnp.uint32)
        return keras.StatelessScope(list(zip(generators, states, strict=True)))


def _rebuild(kind: Any, arguments: dict[str, Any], key: str, classes: int | None) -> Augmentation:
    import keras

    layer = kind.from_config(keras.saving.deserialize_keras_object(arguments))
    return Augmentation(layer, key, classes)


def _as_type(values: jax.Array, dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        values = values.astype(jnp.float32).round().clip(float(limits.min), float(limits.max))
    return values.astype(dtype)


def _on_the_cpu() -> Any:
    """A worker has only the CPU, and the main process must compute the same bits."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return contextlib.nullcontext()

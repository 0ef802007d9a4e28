"""TFRecord files of `tf.train.Example`, read at random and without TensorFlow.

A record is its length in 8 bytes, their checksum in 4, its content, and that content's checksum.
"""

import array
import collections
import copy
import functools
import io
import struct
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.checksums import checksum_files, format_2_checksum_of, spread
from onward.data.dividing import Columns, all_agree, divided
from onward.data.readers import FileOptions
from onward.data.readers.files import is_gzipped
from onward.data.readers.pixels import (
    ImageDecoder,
    ImageFile,
    given_pixel_range,
    learn_pixel_range,
    pixel_range_notes,
    with_given_size,
    with_resizing,
)
from onward.data.sampler import Indices
from onward.data.sources import Encoding, FileSource, Lengths, Source
from onward.errors import UsageError, suggest
from onward.utils.extras import require

_HEADER = struct.Struct("<QI")
_CHECKSUM_SIZE = 4
_CHECKSUM_MASK = 0xA282EAD8
_PNG_START = b"\x89PNG"
_IMAGE_STARTS = (_PNG_START, b"\xff\xd8\xff")

# These limits keep a survey of the records to a few seconds. Each record is checked again when it is read.
_MOST_SURVEYED = 20_000
_LEAST_SURVEYED = 256
_MOST_BYTES_SURVEYED = 128 * 2**20


class Records(FileSource):
    """The records of one or more shards, with a field for each feature."""

    uneven_repair = "Give all examples the same shapes, with the `size` option for images or in `preprocess`."

    def __init__(self, path: Path, files: list[Path], options: FileOptions, key: str) -> None:
        self.key = key
        self._files = files
        self._options = options
        found = divided(lambda file: {"offsets": self._find_offsets(file)}, files)
        self._offsets = [each["offsets"] for each in found]
        self._first_indices = np.cumsum([0, *map(len, self._offsets)])
        super().__init__(int(self._first_indices[-1]), key, path.name)
        self._encoding: Encoding = {}
        self._counts: Lengths = {}  # Of the values in each record, by feature. Copies share it.

    def checksum(self) -> str | None:
        content = checksum_files({str(number): file for number, file in enumerate(self._files)})
        return with_resizing(content, self._options)

    def format_2_checksum(self) -> str | None:
        return format_2_checksum_of(b"".join(offsets.tobytes() for offsets in self._offsets))

    def _masked_crc(self, content: bytes) -> int:
        crc: int = require("google_crc32c", "files", "reading TFRecords", self.key).value(content)
        return (((crc >> 15) | (crc << 17)) + _CHECKSUM_MASK) & 0xFFFFFFFF

    def _damaged(self, file: Path, number: int, how: str) -> UsageError:
        return UsageError(f"{file} is damaged: record {number} {how}. Copy or write it again.", self.key)

    def _find_offsets(self, file: Path) -> np.ndarray:
        """Returns where each record starts. Only the headers are read."""
        offsets = array.array("q")
        offset = 0
        size = file.stat().st_size
        with file.open("rb", buffering=0) as content:
            while offset < size:
                content.seek(offset)
                header = content.read(_HEADER.size).ljust(_HEADER.size)
                length, checksum = _HEADER.unpack(header)
                if checksum != self._masked_crc(header[:-_CHECKSUM_SIZE]):
                    if offset == 0 and is_gzipped(file):
                        raise UsageError(
                            f"{file} is gzipped, so its records can't be read in random order. "
                            "Decompress it first.",
                            self.key,
                        )
                    raise self._damaged(file, len(offsets), "has a length that doesn't match its checksum")
                offsets.append(offset)
                offset += _HEADER.size + length + _CHECKSUM_SIZE
        if offset > size:
            raise self._damaged(file, len(offsets) - 1, "is truncated")
        return np.array(offsets, np.int64)

    def _read_features(self, index: int) -> tuple[dict[str, Any], str]:
        """Returns each feature's values by name, and the record's place for a message."""
        shard = int(np.searchsorted(self._first_indices, index, side="right")) - 1
        file = self._files[shard]
        number = index - int(self._first_indices[shard])
        with file.open("rb") as content:
            content.seek(self._offsets[shard][number])
            length, _ = _HEADER.unpack(content.read(_HEADER.size))
            record = content.read(length)
            if int.from_bytes(content.read(_CHECKSUM_SIZE), "little") != self._masked_crc(record):
                raise self._damaged(file, number, "doesn't match its checksum")
        try:
            entries = _example_class().FromString(record).features.entries
        except Exception:  # Protobuf's error class moves between its versions.
            raise self._damaged(file, number, "is not a tf.train.Example") from None
        features = {entry.name.decode(errors="replace"): _values_of(entry.feature) for entry in entries}
        return features, f"record {number} of {file}"

    def field(self, name: str) -> np.ndarray:
        return Source.field(self.encoded(self.own_encoding()), name)

    def labels(self) -> np.ndarray:
        return Source.labels(self.encoded(self.own_encoding()))

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        return dict(self._learned)

    @functools.cached_property
    def _learned(self) -> Encoding:
        options = self._options
        counts = collections.defaultdict(set)
        dtypes = {}
        pngs = []
        for features, where in self._survey():
            for name, values in features.items():
                counts[name].add(len(values))
                if isinstance(values, np.ndarray) and len(values):
                    dtypes[name] = values.dtype.name
                elif len(values) == 1 and _is_deep_png(values[0]):
                    pngs.append(ImageFile(io.BytesIO(values[0]), f"{name!r} in {where}"))
        for name in options.rename or {}:
            if name not in counts:
                raise self.error(f"has no feature {name!r} to rename. {suggest(name, counts)}")
        lists = options.lists or []
        for name in lists:
            if name not in counts:
                raise self.error(f"has no feature {name!r} to read as a list. {suggest(name, counts)}")

        scalars = sorted(name for name in counts if counts[name] == {1} and name not in lists)
        ragged = {name: dtypes[name] for name in sorted(dtypes) if len(counts[name]) > 1 or name in lists}
        encoding = {"reader": "tfrecord", "scalars": scalars, "ragged": ragged}
        encoding |= options.model_dump(include={"rename", "size", "channels"})
        return with_given_size(encoding, options, self.key) | learn_pixel_range(
            pngs, options.pixel_range, self.key
        )

    def _survey(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Reads all the records if that is quick, and otherwise a sample that is spread over them."""
        size = sum(file.stat().st_size for file in self._files)
        affordable = len(self) * _MOST_BYTES_SURVEYED // size
        most = min(_MOST_SURVEYED, max(_LEAST_SURVEYED, affordable))
        return map(self._read_features, spread(len(self), most).tolist())

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "tfrecord":
            return self.encoded(self.own_encoding(), labelled)
        options = self._options
        encoding = with_given_size(encoding, options, self.key)
        given = options.model_dump(include={"rename"}, exclude_none=True)
        source = copy.copy(self)
        source._encoding = encoding | given | given_pixel_range(options.pixel_range)
        source.notes = self.notes + pixel_range_notes(source._encoding)
        return source

    def lengths(self, also: Collection[str]) -> Lengths | None:
        ragged = self._encoding.get("ragged", {})

        def count_values(shard: int) -> Columns:
            counts: dict[str, list[int]] = {name: [] for name in ragged}
            for index in range(self._first_indices[shard], self._first_indices[shard + 1]):
                features, _ = self._read_features(index)
                for name in ragged:
                    counts[name].append(len(features.get(name, ())))
            return {name: np.array(each, np.int64) for name, each in counts.items()}

        if ragged and not all_agree(ragged.keys() <= self._counts.keys()):
            shards = divided(count_values, range(len(self._files)))
            self._counts.update({name: np.concatenate([shard[name] for shard in shards]) for name in ragged})
        new_names = self._encoding.get("rename") or {}
        return {new_names.get(name, name): self._counts[name] for name in ragged}

    def example(self, index: int) -> dict[str, Any]:
        features, where = self._read_features(index)
        new_names = self._encoding["rename"] or {}
        ragged = self._encoding.get("ragged")  # A run of format 2 has none, and lets a scalar be a list.
        for name, dtype in (ragged or {}).items():
            if len(features.get(name, ())) == 0:  # An empty list may be left out, or have no type.
                features[name] = np.empty(0, dtype)
        example = {}
        for name, value in features.items():
            is_scalar = name in self._encoding["scalars"]
            if is_scalar and len(value) == 1:
                value = value[0]
            elif is_scalar and ragged is not None:
                raise UsageError(
                    f"{where} has {len(value)} values for {name!r}, but each training record that was looked "
                    f"at has one. To read it as a list, give the training data the option `lists: [{name}]`.",
                    self.key,
                )
            if isinstance(value, bytes) and value.startswith(_IMAGE_STARTS):
                decode = ImageDecoder.of(self._encoding, self.key)
                value, _ = decode(ImageFile(io.BytesIO(value), f"{name!r} in {where}"))
            example[new_names.get(name, name)] = value
        return example


def _is_deep_png(content: bytes) -> bool:
    """A PNG's bit depth is the 25th byte of its file."""
    return content.startswith(_PNG_START) and content[24:25] == bytes([16])


def _values_of(feature: Any) -> list[bytes] | np.ndarray:
    if feature.texts.values:
        return list(feature.texts.values)
    if feature.HasField("floats"):
        return np.array(feature.floats.values, np.float32)
    return np.array(feature.integers.values, np.int64)


@functools.cache
def _example_class() -> Any:
    """Defines the wire format of `tf.train.Example` in a pool of its own, where TensorFlow's can't clash."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    messages = {  # Each field has a label, a type and a name, as in a .proto file.
        "Texts": ["repeated bytes values"],
        "Floats": ["repeated float values"],
        "Integers": ["repeated int64 values"],
        "Feature": ["optional Texts texts", "optional Floats floats", "optional Integers integers"],
        "Entry": ["optional bytes name", "optional Feature feature"],
        "Features": ["repeated Entry entries"],
        "Example": ["optional Features features"],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        add_field = file.message_type.add(name=message_name).field.add
        for number, field in enumerate(fields, start=1):
            label, kind, name = field.split()
            if kind in messages:
                types = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            else:
                types = {"type": f"TYPE_{kind.upper()}"}
            add_field(name=name, number=number, label=f"LABEL_{label.upper()}", **types)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

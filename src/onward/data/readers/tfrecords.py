"""TFRecord files of `tf.train.Example`, read at random and without TensorFlow.

A record is its length in 8 bytes, their checksum in 4, its content, and that content's checksum.
"""

import array
import copy
import functools
import io
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.checksums import checksum_files, format_2_checksum_of
from onward.data.readers import FileOptions
from onward.data.readers.files import is_gzipped
from onward.data.readers.images import read_image
from onward.data.sampler import Indices
from onward.data.sources import Encoding, FileSource, Source
from onward.errors import UsageError, suggest
from onward.utils.extras import require

_HEADER = struct.Struct("<QI")
_CHECKSUM_SIZE = 4
_CHECKSUM_MASK = 0xA282EAD8
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")
_RECORDS_SAMPLED = 256


class Records(FileSource):
    """The records of one or more shards, with a field for each feature."""

    uneven_repair = "Give all examples the same shapes, with the `size` option for images or in `preprocess`."

    def __init__(self, path: Path, files: list[Path], options: FileOptions, key: str) -> None:
        self.key = key
        self._files = files
        self._options = options
        self._offsets = [self._find_offsets(file) for file in files]
        self._first_indices = np.cumsum([0, *map(len, self._offsets)])
        super().__init__(int(self._first_indices[-1]), key, path.name)
        self._encoding: Encoding = {}

    def checksum(self) -> str | None:
        return checksum_files({str(number): file for number, file in enumerate(self._files)})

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

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        stride = math.ceil(len(self) / _RECORDS_SAMPLED)
        sample = [self._read_features(index)[0] for index in range(0, len(self), stride)]
        for name in self._options.rename or {}:
            if name not in sample[0]:
                raise self.error(f"has no feature {name!r} to rename. {suggest(name, sample[0])}")
        scalars = []
        for name in sorted(sample[0]):
            if all(len(features.get(name, ())) == 1 for features in sample):
                scalars.append(name)
        options = self._options.model_dump(include={"rename", "size", "channels"})
        return {"reader": "tfrecord", "scalars": scalars} | options

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "tfrecord":
            return self.encoded(self.own_encoding(), labelled)
        source = copy.copy(self)
        source._encoding = encoding | self._options.model_dump(exclude_none=True)
        return source

    def example(self, index: int) -> dict[str, Any]:
        features, where = self._read_features(index)
        new_names = self._encoding["rename"] or {}
        size = self._encoding["size"]
        channels = self._encoding["channels"] or 3
        example = {}
        for name, value in features.items():
            if name in self._encoding["scalars"] and len(value) == 1:
                value = value[0]
            if isinstance(value, bytes) and value.startswith(_IMAGE_STARTS):
                value, _ = read_image(io.BytesIO(value), f"{name!r} in {where}", self.key, size, channels)
            example[new_names.get(name, name)] = value
        return example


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

"""TFRecord files of `tf.train.Example`, read at random and without TensorFlow.

A record is its length in 8 bytes, their checksum in 4, its content, and that content's checksum.
"""

import array
import copy
import functools
import io
import struct
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.readers.compression import is_gzipped
from onward.data.readers.pixels import read_picture
from onward.data.sampler import Indices
from onward.data.settings import FileOptions
from onward.data.sources import Encoding, Lengths, Source
from onward.errors import UsageError, suggest
from onward.utils.extras import require

_HEADER = struct.Struct("<QI")
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff")
_SAMPLED = 256


class Records(Source):
    uneven_repair = "Give all the same shapes, with `size` for pictures or in `preprocess`."

    def __init__(self, files: list[Path], options: FileOptions, key: str, label: str) -> None:
        self.key, self._files, self._options = key, files, options
        self._starts = [self._index(file) for file in files]
        self._ends = np.cumsum([len(starts) for starts in self._starts])
        super().__init__(int(self._ends[-1]) if files else 0, key, label)
        self._encoding: Encoding = {}
        self.checksum = f"{zlib.crc32(b''.join(starts.tobytes() for starts in self._starts)):08x}"

    def _checksum(self, content: bytes) -> int:
        crc: int = require("google_crc32c", "files", "reading TFRecords", self.key).value(content)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    def _damaged(self, file: Path, number: int, how: str) -> UsageError:
        return UsageError(f"{file} is damaged: record {number} {how}. Copy or write it again.", self.key)

    def _index(self, file: Path) -> np.ndarray:
        """Where each record starts. Only the headers are read."""
        starts, start, size = array.array("q"), 0, file.stat().st_size
        with file.open("rb", buffering=0) as content:
            while start < size:
                content.seek(start)
                header = content.read(_HEADER.size).ljust(_HEADER.size)
                length, checksum = _HEADER.unpack(header)
                if checksum != self._checksum(header[:8]):
                    if not start and is_gzipped(file):
                        raise UsageError(
                            f"{file} is gzipped, which rules out random access. Unpack it.", self.key
                        )
                    raise self._damaged(file, len(starts), "has a length that doesn't match its checksum")
                starts.append(start)
                start += _HEADER.size + length + 4
        if start > size:
            raise self._damaged(file, len(starts) - 1, "is cut short")
        return np.array(starts, np.int64)

    def _features(self, index: int) -> tuple[dict[str, Any], str]:
        """Each feature's list, and where the record is."""
        shard = int(np.searchsorted(self._ends, index, side="right"))
        file, number = self._files[shard], index - int(self._ends[shard]) + len(self._starts[shard])
        with file.open("rb") as content:
            content.seek(self._starts[shard][number])
            record = content.read(_HEADER.unpack(content.read(_HEADER.size))[0])
            if int.from_bytes(content.read(4), "little") != self._checksum(record):
                raise self._damaged(file, number, "doesn't match its checksum")
        try:
            entries = _example_class().FromString(record).features.entries
        except Exception:  # Protobuf's error class moves between its versions.
            raise self._damaged(file, number, "is no tf.train.Example") from None
        features: dict[str, Any] = {}
        for entry in entries:
            lists = entry.feature
            numbers = (
                np.array(lists.floats.values, np.float32)
                if lists.HasField("floats")
                else np.array(lists.integers.values, np.int64)
            )
            features[entry.name.decode(errors="replace")] = list(lists.texts.values) or numbers
        return features, f"record {number} of {file}"

    def lengths(self, also: Collection[str]) -> Lengths | None:
        return {}

    def field(self, name: str) -> np.ndarray:
        return Source.field(self.encoded(self.own_encoding()), name)

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        sample = [self._features(index)[0] for index in range(0, len(self), -(-len(self) // _SAMPLED))]
        for name in (self._options.rename or {}).keys() - sample[0].keys():
            raise self.error(f"has no feature {name!r} to rename. {suggest(name, sample[0])}")
        scalars = sorted(name for name in sample[0] if all(len(each.get(name, ())) == 1 for each in sample))
        return {"reader": "tfrecord", "scalars": scalars} | self._options.model_dump(
            include={"rename", "size", "channels"}
        )

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        encoded = copy.copy(self)
        fitted = encoding if encoding and encoding["reader"] == "tfrecord" else self.own_encoding()
        encoded._encoding = {**(fitted or {}), **self._options.model_dump(exclude_none=True)}
        return encoded

    def examples(self, indices: Indices) -> list[Any]:
        return list(map(self._example, indices.tolist()))

    def _example(self, index: int) -> dict[str, Any]:
        (features, where), encoding, example = self._features(index), self._encoding, {}
        for name, values in features.items():
            value = values[0] if name in encoding["scalars"] and len(values) == 1 else values
            if isinstance(value, bytes) and value.startswith(_PICTURES):
                file, channels = io.BytesIO(value), encoding["channels"] or 3
                value, _ = read_picture(file, f"{name!r} in {where}", self.key, encoding["size"], channels)
            example[(encoding["rename"] or {}).get(name, name)] = value
        return example


@functools.cache
def _example_class() -> Any:
    """The wire format of `tf.train.Example`, in a pool of its own, where TensorFlow's can't clash."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, Any, bool]]] = {  # Each field's name, type and whether it repeats.
        "Texts": [("values", field.TYPE_BYTES, True)],
        "Floats": [("values", field.TYPE_FLOAT, True)],
        "Integers": [("values", field.TYPE_INT64, True)],
        "Feature": [("texts", "Texts", False), ("floats", "Floats", False), ("integers", "Integers", False)],
        "Entry": [("name", field.TYPE_BYTES, False), ("feature", "Feature", False)],
        "Features": [("entries", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (part, kind, repeats) in enumerate(fields, start=1):
            types = (
                {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"}
                if isinstance(kind, str)
                else {"type": kind}
            )
            label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            message.field.add(name=part, number=number, label=label, **types)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

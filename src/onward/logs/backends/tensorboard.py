"""TensorBoard's event files."""

import re
import struct
import textwrap
import time
from pathlib import Path

# Its EventFileWriter would import TensorFlow wherever that is installed, so this uses the layer below.
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from onward.logs.details import Detail, Details
from onward.logs.jsonl import Row

_PNG_SIZE_OFFSET = 16


class TensorBoardWriter:
    """Writes a run's logs as TensorBoard's events.

    Each start gets its own file, whose first event tells readers to forget `first_step` and later.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # Readers take files in order of name, so the stamp must grow even if the clock doesn't.
        stamp = int(time.time())
        for path in folder.iterdir():
            earlier = re.search(r"tfevents\.(\d+)", path.name)
            if earlier:
                stamp = max(stamp, int(earlier[1]) + 1)
        self.path = folder / f"events.out.tfevents.{stamp:010d}.onward"
        self._records = RecordWriter(self.path.open("xb"))
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Row) -> None:
        """Writes a row's metrics as scalars."""
        names = [name for name in row if name not in ("step", "epoch")]
        values = [Summary.Value(tag=name, simple_value=row[name]) for name in names]
        self._add(step=row["step"], summary=Summary(value=values))

    def end_step(self, step: int, details: Details) -> None:
        """Writes a step's histograms, images, texts and further numbers."""
        if details:
            self._add(step=step, summary=Summary(value=[_as_value(*pair) for pair in details.items()]))

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _as_value(tag: str, detail: Detail) -> Summary.Value:
    kind, value = detail
    if kind == "number":
        return Summary.Value(tag=tag, simple_value=value)
    if kind == "histogram":
        histogram = HistogramProto(
            min=value["least"],
            max=value["most"],
            num=sum(value["counts"]),
            sum=value["total"],
            sum_squares=value["squares"],
            bucket_limit=detail.edges[1:],
            bucket=value["counts"],
        )
        return Summary.Value(tag=tag, histo=histogram)
    if kind == "image":
        width, height = struct.unpack_from(">II", detail.png, _PNG_SIZE_OFFSET)
        image = Summary.Image(height=height, width=width, encoded_image_string=detail.png)
        return Summary.Value(tag=tag, image=image)
    # TensorBoard renders Markdown, and leaves an indented block as it is.
    block = textwrap.indent(value, "    ", lambda line: True).encode(errors="replace")
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=tag, tensor=TensorProto(dtype=DT_STRING, string_val=[block]), metadata=metadata)

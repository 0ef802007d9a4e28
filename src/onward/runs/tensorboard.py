"""TensorBoard's event files."""

import re
import time
from pathlib import Path

# Its EventFileWriter would import TensorFlow wherever that is installed, so this uses the layer below.
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from onward.runs.logs import Row


class TensorBoardWriter:
    """Each start gets its own file, whose first event tells readers to forget `first_step` and later."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # Readers take files in order of name, so the stamp must grow even if the clock doesn't.
        stamps = [re.search(r"tfevents\.(\d+)", path.name) for path in folder.iterdir()]
        stamp = max([int(time.time()), *(int(match[1]) + 1 for match in stamps if match)])
        self.path = folder / f"events.out.tfevents.{stamp:010d}.onward"
        self._records = RecordWriter(self.path.open("xb"))
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Row) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name not in ("step", "epoch")
        ]
        self._add(step=row["step"], summary=Summary(value=values))

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

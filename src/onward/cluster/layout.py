"""How many devices and processes a command asks for, and which process this one is."""

import dataclasses
import re
from dataclasses import dataclass

from onward.config.runtime import Devices, write_devices
from onward.errors import UsageError

MAX_LOCAL_PROCESSES = 256


@dataclass(frozen=True)
class ProcessLayout:
    devices: Devices = None  # Of each process.
    processes: int | None = None
    coordinator: str | None = None
    process_id: int | None = None
    restarts: int = 0

    def __post_init__(self) -> None:
        if self.coordinator is None and self.process_id is None:
            if (self.processes or 1) > MAX_LOCAL_PROCESSES:
                raise UsageError(f"--processes: one machine starts {MAX_LOCAL_PROCESSES} at most. Use fewer.")
            return
        if self.coordinator is None or self.process_id is None or self.processes is None:
            raise UsageError(
                "To join a group, give all of --coordinator HOST:PORT, --processes N and --process-id I."
            )
        if (
            not (match := re.fullmatch(r"[^\s/]+:(\d{1,5})", self.coordinator))
            or not 0 < int(match[1]) < 2**16
        ):
            raise UsageError(f"--coordinator: expected process 0's HOST:PORT, but got {self.coordinator!r}.")
        if self.process_id >= self.processes:
            raise UsageError(
                f"--process-id: {self.processes} processes count from 0 to {self.processes - 1}."
            )

    @property
    def local_processes(self) -> int:
        """How many this command has to start itself."""
        return 1 if self.coordinator else self.processes or 1

    def flags(self) -> list[str]:
        given = dataclasses.asdict(self) | {"restarts": self.restarts or None}
        given["devices"] = self.devices and write_devices(self.devices)
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]

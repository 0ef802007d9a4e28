"""How many devices and processes a command asks for, and which process this one is."""

import re
from dataclasses import asdict, dataclass

from onward.config.runtime import Devices, write_devices
from onward.errors import UsageError

MAX_LOCAL_PROCESSES = 256


@dataclass(frozen=True)
class ProcessLayout:
    """The flags of the same names, checked against each other. `devices` counts for each process."""

    devices: Devices = None
    processes: int | None = None
    coordinator: str | None = None
    process_id: int | None = None
    restarts: int = 0

    def __post_init__(self) -> None:
        if self.coordinator is None and self.process_id is None:
            if (self.processes or 1) > MAX_LOCAL_PROCESSES:
                raise UsageError(
                    f"--processes: at most {MAX_LOCAL_PROCESSES} processes can be started on one machine. "
                    "Use fewer."
                )
            return
        if self.coordinator is None or self.process_id is None or self.processes is None:
            needed = "--coordinator HOST:PORT, --processes N and --process-id I"
            raise UsageError(f"To join a multi-process run, give all of {needed}.")
        address = re.fullmatch(r"[^\s/]+:(\d{1,5})", self.coordinator)
        if not address or not 0 < int(address[1]) < 2**16:
            raise UsageError(f"--coordinator: expected process 0's HOST:PORT, but got {self.coordinator!r}.")
        if self.process_id >= self.processes:
            last = self.processes - 1
            raise UsageError(
                f"--process-id: with {self.processes} processes, expected a number from 0 to {last}, but "
                f"got {self.process_id}."
            )

    @property
    def local_processes(self) -> int:
        """How many processes this command has to start itself."""
        return 1 if self.coordinator or not self.processes else self.processes

    def flags(self) -> list[str]:
        """Returns the command-line flags that ask for this layout."""
        given = asdict(self) | {"restarts": self.restarts or None}
        if self.devices:
            given["devices"] = write_devices(self.devices)
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]

"""Divides a pass over a whole dataset among the processes of a group, which then exchange the results."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import numpy as np

from onward.errors import UsageError
from onward.utils.distributed import ALONE, ProcessGroup

T = TypeVar("T")
Columns = dict[str, np.ndarray]

# A reader can't take the group for granted, because a user may call `load_data` in one process alone.
_group: ContextVar[ProcessGroup] = ContextVar("group", default=ALONE)


@contextlib.contextmanager
def dividing_among(group: ProcessGroup) -> Iterator[None]:
    """Marks a block in which all processes read the same data, with none of the user's code."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def all_agree(condition: bool) -> bool:
    """Tells whether a condition holds in every process, so that all or none of them make a pass."""
    return all(_group.get().gather(condition))


def divided(work: Callable[[T], Columns], items: Sequence[T]) -> list[Columns]:
    """Returns `work` of each item. Within `dividing_among`, each process works on only its own items."""
    group = _group.get()
    if group.size == 1:
        return [work(item) for item in items]
    group.check_same({"the number of the dataset's parts": len(items)}, "Give all processes the same data.")
    own: Columns = {}

    def work_on_own() -> None:
        with dividing_among(ALONE):  # The work may run the user's code.
            for number in range(group.index, len(items), group.size):
                own.update({f"{number}/{name}": array for name, array in work(items[number]).items()})

    group.in_each(work_on_own)
    message = io.BytesIO()
    np.savez(message, **own)  # type: ignore[arg-type]
    results: list[Columns] = [{} for _ in items]
    for received in group.gather_bytes(message.getvalue()):
        for key, array in np.load(io.BytesIO(received)).items():
            number, _, name = key.partition("/")
            results[int(number)][name] = array
    return results


def read_divided(read: Callable[[Path], bytes], files: Sequence[Path], key: str) -> Iterator[bytes]:
    """Yields `read` of each file. Within `dividing_among`, each of several files is opened by one process.

    Raises:
        UsageError: The processes see different files, or one can't be read. It is blamed on `key`.
    """
    group = _group.get()
    repair = "Give all processes the same files."
    group.check_same({"the number of the dataset's files": len(files)}, repair)
    if group.size == 1 or len(files) == 1:
        yield from map(read, files)
        return
    # The table would otherwise be put together from one machine's first file and another's second.
    sizes = {
        f"the size of {file.name} (file {number})": file.stat().st_size for number, file in enumerate(files)
    }
    group.check_same(sizes, repair)

    def read_own(file: Path) -> Columns:
        try:
            return {"content": np.frombuffer(read(file), np.uint8)}
        except OSError as error:  # The other processes only hear of Onward's own errors.
            problem = f"{file} can't be read: {error.strerror or error}."
            raise UsageError(f"{problem} Check its permissions, or copy it again.", key) from None

    for start in range(0, len(files), group.size):
        for columns in divided(read_own, files[start : start + group.size]):
            yield columns["content"].tobytes()

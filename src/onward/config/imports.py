"""Imports the code that a config names."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from traceback import FrameSummary
from types import ModuleType
from typing import Any

from onward.errors import UsageError, suggest
from onward.utils.user_code import is_users


@contextlib.contextmanager
def importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """Makes `folders` importable, and then forgets their modules: the next config has its own `model.py`."""
    old_path = list(sys.path)
    old_modules = set(sys.modules)
    old_dont_write_bytecode = sys.dont_write_bytecode
    sys.path[:0] = map(str, folders)
    sys.dont_write_bytecode = True  # Reading a run's copy of its sources must not change the run.
    try:
        yield
    finally:
        added = set(sys.modules) - old_modules
        own = {name for name in added if "." not in name and comes_from(sys.modules[name], folders)}
        for name in added:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = old_path
        sys.dont_write_bytecode = old_dont_write_bytecode


def comes_from(module: ModuleType, folders: Sequence[Path]) -> bool:
    """Tells whether a module is the user's own, and lies below one of the folders."""
    return any(set(place.parents) & set(folders) for place in users_places(module))


def users_places(module: ModuleType) -> list[Path]:
    """Returns a module's file or a package's folders, unless they belong to a library."""
    spec = getattr(module, "__spec__", None)
    if not spec or spec.origin in ("built-in", "frozen"):
        return []
    places = spec.submodule_search_locations or [spec.origin]
    return [Path(place) for place in places if place and is_users(place)]


def user_frames(stack: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Returns the frames in the user's code, apart from the outermost, which is the `onward` script."""
    return [frame for frame in stack[1:] if is_users(frame.filename)]


def split_reference(reference: str) -> tuple[Path | str, str]:
    """Splits `file.py:name` into a `Path` and the name, or `package.module:name` into two strings."""
    home, _, name = reference.rpartition(":")
    if home.endswith(".py"):
        return Path(home), name
    return home, name


def resolve(reference: str, key: str) -> Any:
    """Imports and returns the object that `file.py:name` or `package.module:name` stands for.

    Raises:
        UsageError: There is no such file, module or name. The error blames the config's `key`.
    """
    home, name = split_reference(reference)
    if not home or not name:
        raise UsageError(
            f"{reference!r} isn't a reference to code. Write file.py:name or package.module:name.", key
        )
    module = _import_file(home, key) if isinstance(home, Path) else _import_module(home, key)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [n for n, value in vars(module).items() if n[0] != "_" and not inspect.ismodule(value)]
        raise UsageError(f"{home} has nothing named {name!r}. {suggest(name, defined)}", key) from None


def _import_module(name: str, key: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module's name nor a .py file. Write file.py:name.", key)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's own import failed.
        repair = "Install it, or refer to a file instead, as in file.py:name."
        raise UsageError(f"there is no module {name!r}. {repair}", key) from None


def _import_file(file: Path, key: str) -> ModuleType:
    if not file.is_file():
        near = [other.name for other in file.parent.glob("*.py")]
        repair = suggest(file.name, near) if near else "Correct the path."
        raise UsageError(f"{file} doesn't exist. {repair}", key)
    # It keeps its own name where that is free, so that `import model` in a neighbour finds the same module.
    if file.stem.isidentifier() and _is_home_of(file.stem, file):
        return importlib.import_module(file.stem)
    name = f"onward_user_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=None)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _is_home_of(name: str, file: Path) -> bool:
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(name)
        return spec is not None and spec.origin == str(file)
    return False

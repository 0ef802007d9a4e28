"""Imports the code that a config names."""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from traceback import FrameSummary
from types import ModuleType
from typing import Any

from onward.config.paths import split_reference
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
        own = {name for name in added if "." not in name and _comes_from(sys.modules[name], folders)}
        for name in added:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = old_path
        sys.dont_write_bytecode = old_dont_write_bytecode


def _comes_from(module: ModuleType, folders: Sequence[Path]) -> bool:
    return any(set(place.parents) & set(folders) for place in _users_places(module))


def _users_places(module: ModuleType) -> list[Path]:
    """Returns a module's file or a package's folders, unless they belong to a library."""
    spec = getattr(module, "__spec__", None)
    if not spec or spec.origin in ("built-in", "frozen"):
        return []
    places = spec.submodule_search_locations or [spec.origin]
    return [Path(place) for place in places if place and is_users(place)]


class PrivateModules:
    """The modules of one project, kept out of a process that may have its own of the same names.

    They are in `sys.modules` only inside `importable`. Their own `import` statements enter it again, so an
    import inside a function still finds the project's module later on.

    Args:
        folders: The folders that the project's modules are imported from.
    """

    _lock = threading.RLock()

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(folders)
        self._path = list(map(str, folders))
        self._modules: dict[str, ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importing_thread: int | None = None

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Puts the project's modules in the place of their namesakes, for the block."""
        with self._lock, self._namesakes_hidden(), importing_from(self._folders):
            sys.path[:0] = self._path
            old_path = set(sys.path)
            old_modules = set(sys.modules)
            sys.modules.update(self._modules)
            # Built-in and frozen modules still come first.
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._importing_thread = threading.get_ident()
            try:
                yield
            finally:
                self._importing_thread = None
                sys.meta_path.remove(self)
                self._path += [
                    folder for folder in sys.path if folder not in old_path
                ]  # Its code added them.
                for name in set(sys.modules) - old_modules:
                    if _comes_from(sys.modules[name], self._folders):
                        self._modules[name] = sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Python calls this for each new module. The project's own get an `import` that leads back here."""
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader or not is_users(spec.loader.path):
            return None
        if not set(Path(spec.loader.path).parents) & set(self._folders):
            return None
        spec.loader = _LoaderWithBuiltins(name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        is_own = level > 0 or name.partition(".")[0] in self._names()
        needs_scope = is_own and self._importing_thread != threading.get_ident()
        with self.importable() if needs_scope else contextlib.nullcontext():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _names(self) -> set[str]:
        """What a top-level module of the project may be called."""
        entries = [entry for folder in self._path if os.path.isdir(folder) for entry in os.listdir(folder)]
        return {entry.removesuffix(".py") for entry in entries}

    @contextlib.contextmanager
    def _namesakes_hidden(self) -> Iterator[None]:
        loaded = (self._names() & sys.modules.keys()) - {"__main__"}
        namesakes = {name for name in loaded if _users_places(sys.modules[name])}
        names = [name for name in sys.modules if name.partition(".")[0] in namesakes]
        hidden = {name: sys.modules.pop(name) for name in names}
        try:
            yield
        finally:
            sys.modules.update(hidden)


class _LoaderWithBuiltins(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def user_frames(stack: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Returns the frames in the user's code, apart from the outermost, which is the `onward` script."""
    return [frame for frame in stack[1:] if is_users(frame.filename)]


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

"""Imports a project's code without letting it meet the modules of the process around it."""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.config.imports import comes_from, importing_from, users_places
from onward.utils.user_code import is_users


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
                    if comes_from(sys.modules[name], self._folders):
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
        namesakes = {name for name in loaded if users_places(sys.modules[name])}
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

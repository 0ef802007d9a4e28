"""Finds the user's source files: those that a config names, and those beside them that they import."""

import ast
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from onward.config.imports import split_reference
from onward.config.values import references
from onward.utils.user_code import is_users


@dataclass(frozen=True)
class Sources:
    """The user's source files.

    Attributes:
        root: The folder that holds them all.
        files: Their contents, by path from the root.
        import_folders: The folders that their modules are imported from.
    """

    root: Path
    files: dict[str, bytes]
    import_folders: list[Path]

    def loaded(self) -> "Loaded":
        """Returns the user's modules that are imported by now, also in ways that no text shows."""
        files = dict(self.files)
        folders = set()
        outside = {}
        for name, file in sorted(_loaded_modules().items()):
            if not file.is_relative_to(self.root):
                outside[str(file)] = file.read_bytes()
                continue
            files.setdefault(file.relative_to(self.root).as_posix(), file.read_bytes())
            module = file.parent if file.name == "__init__.py" else file
            folder = Path(os.path.normpath(module / Path(*[".."] * len(name.split(".")))))
            if folder.is_relative_to(self.root):
                folders.add(str(folder.relative_to(self.root)))
        return Loaded(files, sorted(folders), outside)


class Loaded(NamedTuple):
    """The user's modules in this process.

    Attributes:
        files: The contents of those below the root, by path from there.
        folders: The folders that they were imported from, such as `src`, by path from the root.
        outside: The contents of the others, by absolute path. A run keeps no copy of them.
    """

    files: dict[str, bytes]
    folders: list[str]
    outside: dict[str, bytes]


def _loaded_modules() -> dict[str, Path]:
    files = {}
    for module in list(sys.modules.values()):
        spec = getattr(module, "__spec__", None)
        is_source = isinstance(spec, ModuleSpec) and str(spec.origin).endswith(".py")
        if spec and is_source and is_users(spec.origin) and os.path.isfile(spec.origin):
            files[spec.name] = Path(os.path.normpath(spec.origin))
    return files


def find_sources(values: object, search: Sequence[Path]) -> Sources:
    """Reads the files that a config names, and those that they import, without running any.

    Args:
        values: The config's values.
        search: The folders that modules are imported from, besides those of the named files.
    """
    homes = [split_reference(reference)[0] for _, reference in references(values)]
    pending = [home for home in homes if isinstance(home, Path)]
    folders = list(dict.fromkeys([*(file.parent for file in pending), *search]))
    used = {file.parent for file in pending}

    def follow(module: str, among: Sequence[Path]) -> None:
        for folder in among:
            files = list(_module_files(folder, module))
            if files:
                pending.extend(files)
                used.add(folder)
                return

    for home in homes:
        if isinstance(home, str):
            follow(home, folders)
    contents: dict[Path, bytes] = {}
    while pending:
        file = pending.pop()
        if file in contents or not file.is_file():
            continue
        contents[file] = file.read_bytes()
        for module, level in _imports(contents[file]):
            follow(module, file.parents[level - 1 : level] if level else folders)

    root = Path(os.path.commonpath(used)) if used else folders[0]
    files = {file.relative_to(root).as_posix(): content for file, content in sorted(contents.items())}
    return Sources(root, files, folders)


def _module_files(folder: Path, module: str) -> Iterator[Path]:
    """Yields the files that importing `module` from `folder` would run."""
    for part in filter(str.isidentifier, module.split(".")):
        folder = folder / part
        yield from filter(Path.is_file, [folder / "__init__.py", folder.with_suffix(".py")])


def _imports(source: bytes) -> Iterator[tuple[str, int]]:
    """Yields each imported module's name, and the number of dots before it.

    They are read from the text, so that an import inside a function that hasn't run yet counts too.
    """
    with contextlib.suppress(SyntaxError, ValueError):  # Importing the file reports these properly.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((alias.name, 0) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((f"{node.module or ''}.{alias.name}", node.level) for alias in node.names)

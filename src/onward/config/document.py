"""The text of a config file, as plain values and the line of each key."""

import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from onward.errors import UsageError, suggest
from onward.utils.files import decode

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000  # Counted with every alias expanded.


@dataclass(frozen=True)
class Document:
    values: Any
    lines: dict[str, int]  # By dotted key.


class _Constructor(SafeConstructor):
    """Leaves `2026-01-31` as text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_document(path: Path, shown: str) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        near = sorted(
            other.name for other in path.parent.glob("*") if other.suffix in (".yaml", ".yml", ".json")
        )
        repair = suggest(path.name, near) if near else "Correct the path, or start with `onward init DIR`."
        raise UsageError(f"{shown} doesn't exist. {repair}") from None
    except OSError as error:
        raise UsageError(
            f"{shown} can't be read: {error.strerror}. Give the path of a config file."
        ) from None
    if len(content) > MAX_BYTES:
        raise UsageError(
            f"{shown} is over {MAX_BYTES // 1024} KiB, a config's limit. Keep data in other files."
        )
    text = decode(content, shown)
    return _parse_json(text, shown) if path.suffix.lower() == ".json" else parse_yaml(text, shown)


def parse_yaml(text: str, shown: str) -> Document:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, in which `1e-3` is a number and `no` is text.
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(text)
        lines = _Survey(shown).of(root)
        return Document(None if root is None else yaml.constructor.construct_document(root), lines)
    except RecursionError:
        raise _too_deep(shown) from None
    except UsageError:
        raise
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        context = getattr(error, "context", None)
        repair = "Check the indentation and quoting there."
        if "\\t" in problem:
            repair = "Indent with spaces, not tabs."
        elif "constructor for the tag" in problem:
            repair = "A config has no tags: name code with {use: file.py:name}."
        elif "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            repair = f"Line {line} has a no-break space, as pasted text often does. Retype it as a space."
        where = f"{shown}, line {mark.line + 1}" if mark else shown
        raise UsageError(
            f"{where}: not valid YAML: {f'{context}, ' if context else ''}{problem}. {repair}"
        ) from None


def _parse_json(text: str, shown: str) -> Document:
    try:
        values = json.loads(text)
    except RecursionError:
        raise _too_deep(shown) from None
    except ValueError as error:
        repair = "Mend it, or rename the file to .yaml, which allows comments and trailing commas."
        raise UsageError(f"{shown}: not valid JSON: {error}. {repair}") from None
    # JSON is also YAML but for its tabs, and that parser knows lines, repeated keys and the limits.
    return Document(values, parse_yaml(text.replace("\t", " "), shown).lines)


class _Survey:
    """Walks the nodes before any value is built, so that a few aliases can't grow into gigabytes."""

    def __init__(self, shown: str) -> None:
        self._shown = shown
        self._lines: dict[str, int] = {}
        self._values = 0

    def of(self, root: Node | None) -> dict[str, int]:
        if root is not None:
            self._visit(root, ())
        return self._lines

    def _visit(self, node: Node, path: tuple[str, ...]) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            problem = (
                f"holds more than {MAX_VALUES:,} values once its aliases are expanded, a config's limit."
            )
            raise UsageError(f"{self._shown} {problem} Keep data in other files.")
        if len(path) > MAX_DEPTH:
            raise _too_deep(self._shown)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[".".join((*path, str(index)))] = item.start_mark.line + 1
                self._visit(item, (*path, str(index)))
        elif isinstance(node, MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise UsageError(
                        f"{self._shown}, line {line}: a key must be a plain name. Check the braces."
                    )
                dotted = ".".join((*path, key.value))
                if key.value in seen:
                    problem = f"given twice, first on line {seen[key.value]}. Remove one."
                    raise UsageError(f"{self._shown}, line {line}: {dotted}: {problem}")
                seen[key.value] = self._lines[dotted] = line
                self._visit(value, (*path, key.value))


def _too_deep(shown: str) -> UsageError:
    return UsageError(f"{shown} is nested more than {MAX_DEPTH} levels deep, a config's limit. Flatten it.")


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        is_script = re.fullmatch(r"[!-~][ -~]*\n([ -~]+\n)*", value)  # Other text may need its escapes.
        return super().represent_scalar(tag, value, "|" if is_script else style, anchor)


def dump_yaml(values: dict[str, Any], version: tuple[int, int] | None = None) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.version = _Representer, version
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(values, text)
    return text.getvalue()

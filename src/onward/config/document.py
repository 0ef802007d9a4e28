"""The text of a config file, as plain values and the line of each key."""

import io
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from onward.config import interpolation
from onward.errors import UsageError, suggest
from onward.settings import describe
from onward.utils.files import decode

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000  # They are counted with every alias expanded.
_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Document:
    """Parsed values, and the line number of each dotted key."""

    values: Any
    lines: dict[str, int]


class _Constructor(SafeConstructor):
    """Leaves `2026-01-31` as text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_document(path: Path, shown: str, expected: str) -> Document:
    """Reads a YAML or JSON file that holds a mapping. An empty file gives an empty one.

    Args:
        path: The file.
        shown: Its name in error messages.
        expected: What it should hold, for the message if that is no mapping.

    Raises:
        UsageError: The file is missing, malformed, or over a limit.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        near = sorted(other.name for other in path.parent.glob("*") if other.suffix in _SUFFIXES)
        repair = suggest(path.name, near) if near else "Correct the path, or start with `onward init DIR`."
        raise UsageError(f"{shown} doesn't exist. {repair}") from None
    except OSError as error:
        problem = f"{shown} can't be read: {error.strerror}."
        raise UsageError(f"{problem} Give the path of a config file.") from None
    if len(content) > MAX_BYTES:
        raise _too_large(f"{shown} is over {MAX_BYTES // 1024} KiB")
    parse = _parse_json if path.suffix.lower() == ".json" else parse_yaml
    text, is_guess = decode(content, shown, "Save it as UTF-8.")
    if is_guess:
        notice = (
            "isn't in a Unicode encoding, so it is read as Windows-1252. If that is wrong, save it as UTF-8."
        )
        print(f"{shown} {notice}", file=sys.stderr)
    document = parse(text, shown)
    if document.values is None:
        return Document({}, document.lines)
    if not isinstance(document.values, dict):
        raise UsageError(f"{shown}: expected {expected}, but got {describe(document.values)}.")
    return document


def parse_yaml(text: str, shown: str) -> Document:
    """Parses `text`, or raises a `UsageError` that calls it `shown`."""
    yaml = YAML(typ="safe", pure=True)  # This is YAML 1.2, in which `1e-3` is a number and `no` is text.
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(text)
        if root is None:
            return Document(None, {})
        lines = _check_nodes(root, shown)
        return Document(yaml.constructor.construct_document(root), lines)
    except RecursionError:
        raise _too_deep(shown) from None
    except UsageError:
        raise
    except (YAMLError, ValueError) as error:
        raise _not_yaml(error, text, shown) from None


def _not_yaml(error: Exception, text: str, shown: str) -> UsageError:
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    repair = "Check the indentation and quoting there."
    if "\\t" in problem:
        repair = "Indent with spaces, not tabs."
    elif "constructor for the tag" in problem:
        repair = "YAML tags aren't supported. To refer to code, write {use: file.py:name}."
    elif "${" in text:
        repair = f"{repair} {interpolation.REPAIR}"
    elif "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        repair = f"Line {line} has a no-break space, as pasted text often does. Retype it as a space."
    context = getattr(error, "context", None)
    if context:
        problem = f"{context}, {problem}"
    mark = getattr(error, "problem_mark", None)
    where = f"{shown}, line {mark.line + 1}" if mark else shown
    return UsageError(f"{where}: not valid YAML: {problem}. {repair}")


def _parse_json(text: str, shown: str) -> Document:
    try:
        values = json.loads(text)
    except RecursionError:
        raise _too_deep(shown) from None
    except ValueError as error:
        repair = "Fix the syntax, or rename the file to .yaml, which allows comments and trailing commas."
        raise UsageError(f"{shown}: not valid JSON: {error}. {repair}") from None
    # JSON is also YAML but for its tabs, and that parser knows lines, repeated keys and the limits.
    return Document(values, parse_yaml(text.replace("\t", " "), shown).lines)


def _check_nodes(root: Node, shown: str) -> dict[str, int]:
    """Checks the keys and the limits, and returns the line of each dotted key.

    It walks the nodes before any value is built, so that a few aliases can't grow into gigabytes.
    """
    lines: dict[str, int] = {}
    count = 0

    def visit(node: Node, path: tuple[str, ...]) -> None:
        nonlocal count
        count += 1
        if count > MAX_VALUES:
            raise _too_large(f"{shown} holds more than {MAX_VALUES:,} values once its aliases are expanded")
        if len(path) > MAX_DEPTH:
            raise _too_deep(shown)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                lines[".".join((*path, str(index)))] = item.start_mark.line + 1
                visit(item, (*path, str(index)))
        elif isinstance(node, MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise UsageError(f"{shown}, line {line}: a key must be a plain name. Check the braces.")
                dotted = ".".join((*path, key.value))
                if key.value in seen:
                    problem = f"given twice, first on line {seen[key.value]}. Remove one."
                    raise UsageError(f"{shown}, line {line}: {dotted}: {problem}")
                seen[key.value] = line
                lines[dotted] = line
                visit(value, (*path, key.value))

    visit(root, ())
    return lines


def _too_large(problem: str) -> UsageError:
    return UsageError(f"{problem}, which is the limit for a config. Keep data in separate files.")


def _too_deep(shown: str) -> UsageError:
    return UsageError(
        f"{shown} is nested more than {MAX_DEPTH} levels deep, which is the limit for a config. Use fewer "
        "levels."
    )


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: str, value: str, style: str | None = None, anchor: Any = None) -> Any:
        is_script = re.fullmatch(r"[!-~][ -~]*\n([ -~]+\n)*", value)  # Other text may need its escapes.
        return super().represent_scalar(tag, value, "|" if is_script else style, anchor)


def dump_yaml(values: dict[str, Any], version: tuple[int, int] | None = None) -> str:
    """Returns `values` as block-style YAML of this `version`, in their own order and without aliases."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.version = version
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()

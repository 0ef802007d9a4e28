"""Makes the command reference from the commands' own help."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from onward.cli.app import app

INTRODUCTION = """\
# Commands

<!-- `make docs` writes this page. To change a command's text, edit its help in the source code. -->

This page describes every command. `onward COMMAND --help` prints the same text. Commands write their results
to standard output, and their progress to standard error.
"""

EXIT_CODES = """\
## Exit codes

| Code | Meaning |
| --- | --- |
| 0 | The command finished. |
| 1 | The run failed: it diverged, your code raised an exception, a checkpoint is damaged or couldn't be \
written, a process was lost, or the mirror can't be reached. |
| 2 | The command, the config or the data is invalid. |
| 75 | The run reached its `time_limit`, and was saved. |
| 128 + the signal's number | The run was interrupted. Ctrl-C gives 130, and SIGTERM gives 143. |
"""

# Click doesn't rewrap a paragraph that starts with this character.
_EXAMPLE_MARK = "\b\nExample:\n"


def render() -> str:
    """Returns the page as Markdown."""
    commands = typer.main.get_command(app).commands
    overview = ["| Command | What it does |", "| --- | --- |"]
    for name, command in commands.items():
        summary = command.help.splitlines()[0]
        overview.append(f"| [`onward {name}`](#onward-{name}) | {summary} |")
    blocks = [INTRODUCTION.strip(), "\n".join(overview)]
    for name, command in commands.items():
        blocks += _describe(name, command)
    return "\n\n".join([*blocks, EXIT_CODES])


def _describe(name: str, command: Any) -> Iterator[str]:
    description, example = command.help.split(_EXAMPLE_MARK)
    example_lines = [f"$ {line}" for line in inspect.cleandoc("\n" + example).splitlines()]
    yield f"## onward {name}"
    yield description.strip()
    yield "\n".join(["```console", *example_lines, "```"])
    shown = [parameter for parameter in command.params if not parameter.hidden]
    rows = [f"| {_spelling(parameter)} | {_meaning(parameter)} |" for parameter in shown]
    yield "\n".join(["| Argument or option | Meaning |", "| --- | --- |", *rows])


def _spelling(parameter: Any) -> str:
    # A bar would end the table's cell.
    value = (parameter.metavar or "").replace("|", " or ")
    if parameter.param_type_name == "argument":
        return f"`{value}`"
    return ", ".join(f"`{flag} {value}`" if value else f"`{flag}`" for flag in parameter.opts)


def _meaning(parameter: Any) -> str:
    # On a web page, Markdown would read a placeholder such as <config name> as an HTML tag.
    meaning = parameter.help.replace("<", "&lt;")
    if parameter.required and parameter.param_type_name == "option":
        return f"{meaning} Required."
    if parameter.default:
        return f"{meaning} Default: `{parameter.default}`."
    return meaning

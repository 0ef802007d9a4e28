"""Optional dependencies, imported when they are used."""

import importlib
from typing import Any

from onward.errors import UsageError


def require(module: str, extra: str, purpose: str, key: str | None = None) -> Any:
    """Imports and returns an optional module.

    Args:
        module: The module's full name.
        extra: The extra of Onward's that installs it.
        purpose: What needs the module, as the subject of the error message.
        key: The setting that asked for it, if any.

    Raises:
        UsageError: If the module can't be imported.
    """
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing(module, extra, purpose, key) from None


def missing(module: str, extra: str, purpose: str, key: str | None) -> UsageError:
    """Returns the error that says which extra to install. The arguments are those of `require`."""
    return UsageError(f"{purpose} needs {module.partition('.')[0]}. {install_advice(extra)}", key)


def install_advice(extra: str) -> str:
    return f"Install Onward's `{extra}` extra: run pip install '.[{extra}]' in Onward's source folder."

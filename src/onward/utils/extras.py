"""Optional dependencies, imported when they are used."""

import importlib
from typing import Any

from onward.errors import UsageError


def require(module: str, extra: str, purpose: str, key: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing(module, extra, purpose, key) from None


def missing(module: str, extra: str, purpose: str, key: str | None) -> UsageError:
    repair = f"Install Onward's `{extra}` extra: pip install '.[{extra}]' in its folder."
    return UsageError(f"{purpose} needs {module.partition('.')[0]}. {repair}", key)

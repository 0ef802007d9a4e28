"""The base of every group of settings.

A setting is declared once, as a field beside the code that uses it. That declaration checks the Python
call and the config file, is the setting's row in `docs/reference/settings.md`, and has the setting's traits.
"""

import contextlib
import enum
import numbers
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from onward.errors import UsageError, brief, nearest, suggest


class Trait(enum.Enum):
    """What a declaration may say about a setting or a whole block, as in `Annotated[bool, Trait.HARMLESS]`.

    A setting without a trait affects the weights. A run records it, a resume refuses to change it, and all
    the processes of a group must agree on it.
    """

    HARMLESS = "It leaves the weights alone, up to rounding, so a resume may change it."
    PER_MACHINE = "It names a place, which may differ between the processes of a group."
    UNRECORDED = "It has no effect on any result, so a run neither records nor compares it."


def as_whole(value: object) -> object:
    """Lets `1e3` and NumPy's integers stand for an `int`, but not `true`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    return value


def as_list(value: object) -> object:
    """Lets one item stand for a list of it."""
    if isinstance(value, str | int):
        return [value]
    return list(value) if isinstance(value, tuple) else value


Whole = Annotated[int, pydantic.BeforeValidator(as_whole)]
Count = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(as_whole)]

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping of names to values",
    "finite_number": "a finite number",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "string_type": "text",
}


class Settings(pydantic.BaseModel):
    """A block of settings. It is typed, strict and immutable."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def parse(cls, values: object, key: str = "") -> Self:
        """Checks `values`, or raises a `UsageError` for the first bad one, named from `key` down."""
        with explained(key):
            return cls.model_validate(values)

    @classmethod
    def expand(cls, value: object) -> object:
        """Turns a short form, such as a bare name, into the mapping that it stands for."""
        return value

    @classmethod
    def walk(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every setting in this group and below it, by dotted key."""
        for name, field in cls.model_fields.items():
            yield prefix + name, field
            if get_origin(field.annotation) not in (dict, list):
                for kind in get_args(field.annotation) or [field.annotation]:
                    if isinstance(kind, type) and issubclass(kind, Settings):
                        yield from kind.walk(f"{prefix}{name}.")

    @classmethod
    def has_trait(cls, key: str, trait: Trait) -> bool:
        """Whether the setting at a dotted key, or a block around it, is declared with this trait."""
        # A subclass may declare a field again to narrow its type, which doesn't change its traits.
        fields = (each for base in cls.__mro__ if issubclass(base, Settings) for each in base.walk())
        return any(trait in field.metadata and f"{key}.".startswith(f"{name}.") for name, field in fields)

    def recorded(self) -> dict[str, Any]:
        """The values that a run records."""
        return {
            key: value
            for key, value in self.model_dump().items()
            if not self.has_trait(key, Trait.UNRECORDED)
        }

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: object) -> object:
        value = cls.expand(value)
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            keys = ", ".join(cls.model_fields)
            raise UsageError(f"expected a mapping with keys such as {keys}, but got {brief(value)}.")
        missing = [name for name, field in cls.model_fields.items() if field.is_required()]
        missing = [name for name in missing if name not in value]
        for name in value:
            # Where other keys are the user's own, one is a mistake only if it resembles a missing key.
            suspect = cls.model_config["extra"] == "forbid" or nearest(name, missing)
            if name not in cls.model_fields and suspect:
                raise UsageError(f"unknown key. {cls._suggest(name)}", key=str(name))
        if missing:
            purpose = cls.model_fields[missing[0]].description
            raise UsageError(f"required, but not given. Add it. {purpose}", key=missing[0])
        return dict(value)

    @classmethod
    def _suggest(cls, name: object) -> str:
        if "." in str(name):
            outer, _, inner = str(name).partition(".")
            return (
                f"dotted keys only work on the command line. Nest the keys instead: {outer}: {{{inner}: ...}}"
            )
        fields = dict(cls.walk())
        misplaced = [key for key in fields if key.endswith(f".{name}")]
        misplaced.sort(key=lambda key: not fields[key].is_required())
        return f"Did you mean {misplaced[0]!r}?" if misplaced else suggest(name, cls.model_fields)


@contextlib.contextmanager
def explained(key: str) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as invalid:
        raise _explain(invalid.errors()[0], key) from None


def _explain(error: ErrorDetails, key: str) -> UsageError:
    path = [key, *map(str, error["loc"])]
    cause: Any = error.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        path.append(cause.key or "")
        problem = cause.problem
    else:
        expected = _EXPECTED.get(error["type"]) or error["msg"].removeprefix("Input should be ")
        problem = f"expected {expected}, but got {describe(error['input'])}."
    return UsageError(problem, key=".".join(part for part in path if part))


def describe(value: object) -> str:
    """A value as a message shows it, so that `'64'` in quotes is seen to be text."""
    if value is None:
        return "no value"
    return f"the text {brief(value)}" if isinstance(value, str) else brief(value)

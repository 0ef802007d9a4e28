"""The settings of reading, splitting and loading data."""

import itertools
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import Span, Time
from onward.errors import UsageError
from onward.settings import Count, Settings, Trait, Whole, as_whole, describe
from onward.utils.patterns import Patterns

MAX_BUCKETS = 256


class Workers(Settings):
    count: Whole = Field(
        0, ge=0, le=256, description="With 0, the training thread reads. It may stand for the block."
    )
    kind: Literal["process", "thread"] = Field("process", description="`process` or `thread`.")
    ahead: Count | None = Field(
        None, description="How many batches are kept ready on the device. Defaults to two for each worker."
    )
    timeout: Time = Field(Span(10, "minute"), description="The longest wait for one batch.")

    @classmethod
    def expand(cls, value: object) -> object:
        return value if isinstance(value, dict | Workers) else {"count": value}

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        for name, value in self:
            if not self.count and value != type(self).model_fields[name].default:
                raise UsageError("it has no effect without workers. Add `count: 2`, say.", name)
        return self


class Loading(Settings):
    batch_size: Count = Field(description="Examples per update.")
    buckets: Any = Field(
        None, description="How many widths ragged fields are padded to, or a list of the widths."
    )
    ragged: Patterns = Field([], description="Fields to pad and mask, even if the first batch is even.")
    workers: Annotated[Workers, Trait.UNRECORDED] = Workers()

    @pydantic.field_validator("buckets")
    @classmethod
    def _check_buckets(cls, given: Any) -> Any:
        if given is None:
            return None
        is_list = isinstance(given, list | tuple)
        numbers: list[Any] = [as_whole(each) for each in (given if is_list else [given])]
        if not numbers or any(type(number) is not int or number < 1 for number in numbers):
            raise UsageError(
                f"expected a count such as 8, or widths such as [32, 64], but got {describe(given)}."
            )
        if any(later <= earlier for earlier, later in itertools.pairwise(numbers)):
            raise UsageError(f"{numbers} doesn't rise. List the widths in order.")
        if (len(numbers) if is_list else numbers[0]) > MAX_BUCKETS:
            raise UsageError(
                f"each width is compiled, and the limit is {MAX_BUCKETS}. For one width, give a list."
            )
        return numbers if is_list else numbers[0]


class Split(Settings):
    """Each other key names an evaluation set, and gives its share of the examples."""

    model_config = pydantic.ConfigDict(extra="allow")

    by: str | None = Field(None, description="A field or column whose groups stay together.")
    seed: Whole | None = Field(None, ge=0, lt=2**32, description="Defaults to the run's seed.")

    @classmethod
    def expand(cls, value: object) -> object:
        return {"val": value} if isinstance(value, float) else value

    @property
    def shares(self) -> dict[str, float]:
        return dict(self.model_extra or {})

    @pydantic.model_validator(mode="after")
    def _check_shares(self) -> Self:
        for name, share in self.shares.items():
            if not isinstance(share, float) or not 0 < share < 1:
                problem = f"expected a set's share between 0 and 1, but got {describe(share)}."
                raise UsageError(f"{problem} Write it like {{val: 0.2, by: writer}}.", name)
        if not 0 < sum(self.shares.values()) < 1 - 1e-9:
            raise UsageError("the shares must leave something to train on, as in {val: 0.1, test: 0.1}.")
        return self

"""The settings of reading, splitting and loading data."""

import itertools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import Span, Time
from onward.errors import UsageError, brief, listing, nearest, suggest
from onward.settings import Count, Settings, Trait, Whole, as_whole, describe
from onward.utils.patterns import Patterns

MAX_BUCKETS = 256
MAX_DATASETS = 1000
MAX_FOLDS = 10_000
MAX_PACK = 2**24
VALIDATION = "val"
PREPROCESS = "preprocess"


class Workers(Settings):
    count: Whole = Field(
        0,
        ge=0,
        le=256,
        description="The number of data loader workers that prepare batches in the background. "
        "With 0, batches are loaded on the training thread. `workers: 4` is short for `workers: {count: 4}`.",
    )
    kind: Literal["process", "thread"] = Field(
        "process",
        description="Whether each data loader worker is a `process` or a `thread`. "
        "Threads suit loading that mostly waits for files or the network.",
    )
    ahead: Count | None = Field(
        None,
        description="Prefetching: the number of batches that the data loader workers keep ready on the "
        "device. Defaults to two per worker.",
    )
    timeout: Time = Field(
        Span(10, "minute"),
        description="How long to wait for a data loader worker to produce one batch before the run fails.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return value if isinstance(value, dict | Workers) else {"count": value}

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        for name, value in self:
            if not self.count and value != type(self).model_fields[name].default:
                raise UsageError(
                    "this setting has no effect without data loader workers. "
                    "Add some, for example with `count: 2`.",
                    name,
                )
        return self


class Loading(Settings):
    batch_size: Count | None = Field(
        description="The batch size: the number of examples in each update, across all devices and "
        "microbatches. Write `null` if the data is already batched, as a PyTorch `DataLoader` is."
    )
    buckets: Any = Field(
        None,
        description="Length bucketing for variable-length fields: the number of padded lengths to use, or a "
        "list of the lengths, such as `[32, 64]`. By default, Onward chooses up to 8 from the training data.",
    )
    ragged: Patterns = Field(
        [],
        description="The names of fields to treat as variable-length, so that they are padded and masked "
        "even if all examples in the first batch have the same length.",
    )
    pack: Count | None = Field(
        None,
        le=MAX_PACK,
        description="Sequence packing: the number of tokens in a row. Each row is filled with whole "
        "examples, and `batch_size` counts rows. Text that is longer than a row is truncated.",
    )
    workers: Annotated[Workers, Trait.UNRECORDED] = Workers()

    @pydantic.model_validator(mode="after")
    def _check_padding(self) -> Self:
        for name in ("buckets", "ragged", "pack"):
            if self.batch_size is None and getattr(self, name):
                raise UsageError(
                    "Onward doesn't pad data that is already batched. Remove this setting, or pass single "
                    "examples and a batch size.",
                    name,
                )
        if self.pack and self.buckets:
            raise UsageError("packed rows all have one length. Remove `buckets` or `pack`.", "buckets")
        return self

    @pydantic.field_validator("buckets")
    @classmethod
    def _check_buckets(cls, given: Any) -> Any:
        if given is None:
            return None
        is_list = isinstance(given, list | tuple)
        numbers: list[Any] = [as_whole(each) for each in (given if is_list else [given])]
        if not numbers or any(type(number) is not int or number < 1 for number in numbers):
            raise UsageError(
                "expected a number of buckets such as 8, or padded lengths such as [32, 64], but got "
                f"{describe(given)}."
            )
        if any(later <= earlier for earlier, later in itertools.pairwise(numbers)):
            raise UsageError(
                f"the padded lengths {numbers} are not increasing. List them from shortest to longest."
            )
        if (len(numbers) if is_list else numbers[0]) > MAX_BUCKETS:
            raise UsageError(
                f"at most {MAX_BUCKETS} buckets are allowed, because each one is compiled separately. "
                "To pad to one fixed length, give it as a list, such as [512]."
            )
        return numbers if is_list else numbers[0]


def check_mix(datasets: object, weights: object, key: str) -> None:
    """Checks the names and the weights of a mix. `key` is what the datasets were given as."""
    if (
        not isinstance(datasets, Mapping)
        or not datasets
        or not all(isinstance(name, str) for name in datasets)
    ):
        problem = (
            f"expected datasets by name, such as {{'web': web, 'code': code}}, but got {brief(datasets)}."
        )
        raise UsageError(problem, key)
    if len(datasets) > MAX_DATASETS:
        raise UsageError(f"a mix can have at most {MAX_DATASETS:,} datasets. Join some of them.", key)
    if weights is None:
        return
    if not isinstance(weights, Mapping):
        problem = f"expected a number for each name ({listing(datasets)}), but got {describe(weights)}."
        raise UsageError(problem, "weights")
    for name, weight in weights.items():
        if name not in datasets:
            raise UsageError(f"no dataset has this name. {suggest(name, datasets)}", f"weights.{name}")
        is_number = isinstance(weight, Real) and not isinstance(weight, bool)
        if not is_number or not 0 <= weight < math.inf:
            raise UsageError(f"expected a number, 0 or more, but got {describe(weight)}.", f"weights.{name}")
    for name in datasets:
        if name not in weights:
            raise UsageError(f"{name!r} has no weight. Give one for each dataset.", "weights")
    if not any(weights.values()):
        raise UsageError("all weights are 0. Make at least one of them greater.", "weights")


def is_share(value: object) -> bool:
    """Tells whether a value is a fraction of a dataset."""
    return isinstance(value, float) and 0 < value < 1


def _is_unset(value: object) -> bool:
    return value is None


class Split(Settings):
    """Each other key names an evaluation set, and gives its share of the examples."""

    model_config = pydantic.ConfigDict(extra="allow")

    by: str | None = Field(
        None,
        description="A field or column to group by when `data.train` is split into training and evaluation "
        "datasets, as in `split: {val: 0.2, by: patient}`. "
        "Examples with the same value stay in the same part.",
    )
    seed: Whole | None = Field(
        None,
        ge=0,
        lt=2**32,
        description="The random seed for splitting `data.train`. "
        "Defaults to the run's seed. Set it to get the same split in runs with different seeds.",
    )

    stratify: bool | str = Field(
        False,
        exclude_if=lambda stratify: stratify is False,
        description="A stratified split: `true` gives every part the same proportions of each label. "
        "To stratify by another field or column, give its name.",
    )
    time: str | None = Field(
        None,
        min_length=1,
        exclude_if=_is_unset,
        description="A split by time: the field or column with the dates, as in `split: {val: 0.2, time: "
        "date}`. The latest examples are held out, and the part that is listed last is the latest.",
    )
    folds: Whole | None = Field(
        None,
        ge=2,
        le=MAX_FOLDS,
        exclude_if=_is_unset,
        description="The number of folds for k-fold cross-validation. One of them becomes the evaluation "
        "dataset `val`. Fractions such as `test: 0.1` are held out first, and are the same for every fold.",
    )
    fold: Whole | None = Field(
        None,
        ge=0,
        exclude_if=_is_unset,
        description="Which of the `folds` is `val`, counted from 0. Defaults to 0. "
        "Sweep over this setting to cross-validate.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {VALIDATION: value} if isinstance(value, float) else value

    @property
    def shares(self) -> dict[str, float]:
        return dict(self.model_extra or {})

    @property
    def names(self) -> list[str]:
        """The evaluation sets that the split makes."""
        return [VALIDATION, *self.shares] if self.folds else list(self.shares)

    @property
    def held_out_fold(self) -> int:
        return self.fold or 0

    @property
    def part_count(self) -> int:
        """The number of pieces that the data is cut into. By time, the first fold needs an earlier one."""
        if self.folds and self.time:
            return len(self.shares) + self.folds + 1
        return len(self.shares) + (self.folds or 1)

    @pydantic.field_validator("stratify", mode="before")
    @classmethod
    def _check_stratify(cls, given: object) -> object:
        if given is None:
            return False
        if not isinstance(given, bool | str) or given == "":
            raise UsageError(f"expected true, or the name of a field or column, but got {describe(given)}.")
        return given

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _with_shares(cls, value: object, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        """A fraction names an evaluation set even under a setting's name, as in `time: 0.2`."""
        value = cls.expand(value)
        if not isinstance(value, Mapping):
            return validate(value)
        options = {}
        shares = {}
        for name, item in value.items():
            if name in ("by", "seed") or (name in cls.model_fields and not is_share(item)):
                options[name] = item
            elif item is not None:
                shares[name] = item
        split = validate(options)
        split.__pydantic_extra__ = shares
        split._check_shares()
        split._check_combination()
        return split

    def _check_shares(self) -> None:
        for name, share in self.shares.items():
            if not is_share(share):
                match = nearest(name, type(self).model_fields)
                repair = f"Did you mean {match!r}?" if match else "Write it like {val: 0.2, by: writer}."
                raise UsageError(
                    f"expected a fraction between 0 and 1, but got {describe(share)}. {repair}", str(name)
                )
        if self.fold is not None and not self.folds:
            raise UsageError("this setting needs the number of folds. Add it, as in `folds: 5`.", "fold")
        if not self.names or sum(self.shares.values()) >= 1 - 1e-9:
            raise UsageError(
                "the fractions must add up to more than 0 and less than 1, as in {val: 0.1, test: 0.1}. "
                "The remaining examples are used for training."
            )

    def _check_combination(self) -> None:
        if self.folds and self.held_out_fold >= self.folds:
            raise UsageError(
                f"folds are counted from 0, so there is no fold {self.fold}. Use 0 to {self.folds - 1}.",
                "fold",
            )
        if self.folds and VALIDATION in self.shares:
            raise UsageError(
                "with `folds`, one fold is `val`, so it has no fraction. Remove the fraction, or override it "
                "with data.split.val=null.",
                VALIDATION,
            )
        given = {"by": self.by, "stratify": self.stratify or None, "seed": self.seed}
        for name, value in given.items():
            if self.time and value is not None:
                raise UsageError(
                    "a split by `time` holds out the latest examples, whatever their group or class, and "
                    f"draws nothing at random. Remove `{name}` or `time`.",
                    name,
                )

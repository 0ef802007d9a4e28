"""Reads the name of a file or folder, such as `seg_train`, as a split and the words around it."""

import re
from typing import NamedTuple

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "devel", "development"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["eval", "evaluation"], "eval"),
    **dict.fromkeys(["holdout", "heldout"], "holdout"),
    **dict.fromkeys(["unlabeled", "unlabelled", "unsupervised", "unsup"], "unlabeled"),
    **dict.fromkeys(["pred", "predict", "prediction", "inference"], "pred"),
}

# These words say nothing about what a file or folder holds.
_FILLER = re.compile(
    r"sets?|data|dataset|split|part|shard|of|public|private|final"
    r"|csv|tsv|gz|jsonl|parquet|pq|np[yz]|tfrec(ords?)?|idx|ubyte"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_JOINED_WORDS = re.compile(
    rf"([xy]?)({'|'.join(_SPLITS)})(sets?|data|dataset|images|imgs|labels|masks|annot|val)?"
)


class SplitName(NamedTuple):
    """What a name says.

    Attributes:
        splits: The splits that it mentions, each in one spelling, such as `val` for `Validation`.
        rest: Its other words, in lower case and joined by spaces.
    """

    splits: tuple[str, ...]
    rest: str

    @property
    def split(self) -> str:
        """The split, such as `train` or `trainval`. It is empty if the name mentions none."""
        return "".join(dict.fromkeys(self.splits))


def parse_name(name: str) -> SplitName:
    words = words_in(name)
    splits = [_SPLITS[word] for word in words if word in _SPLITS]
    rest = [word for word in words if word not in _SPLITS and not _FILLER.fullmatch(word)]
    return SplitName(tuple(splits), " ".join(rest))


def words_in(name: str) -> list[str]:
    """Returns the words in lower case, without numbers. Of a partition's `key=value`, the value counts."""
    value = name.rpartition("=")[2].replace("t10k", "test")  # That is MNIST's name for it.
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(value)):
        joined = _JOINED_WORDS.fullmatch(word)
        words += filter(None, joined.groups()) if joined else [word]
    return words


def without_split(stem: str) -> str:
    """Returns `x` for `x_train`, `train-x` or `xTrain`, so that each split has the same fields."""
    longest_first = "|".join(sorted(_SPLITS, key=len, reverse=True))
    name = re.sub(rf"[-_. ]({longest_first})(?![a-z])", "", stem, count=1, flags=re.IGNORECASE)
    if name == stem:
        name = re.sub(rf"({longest_first})[-_ ]?", "", stem, count=1, flags=re.IGNORECASE)
    return name

"""Finds the train, validation and test splits among a folder's files, and chooses one of them."""

import collections
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from onward.data.readers.split_names import SplitName, parse_name, words_in
from onward.errors import UsageError, listing

ALL = "all"

# One of these is a split even if nothing beside it is called train. `valid` and `dev` have other meanings.
_HELD_OUT_WORDS = {"test", "testing", "val", "validation", "holdout", "heldout"}
_PARTITION_KEYS = {"split", "set", "subset"}

_Parts = tuple[str, ...]  # A file's path below the folder that is being read.


class Splits(NamedTuple):
    """The splits below a folder.

    Attributes:
        files: Each split's files.
        places: For each split, the files or folders whose names told of it, relative to the folder.
        strays: The files and folders that belong to no split.
    """

    files: dict[str, list[Path]]
    places: dict[str, list[Path]]
    strays: list[Path]


def find_splits(root: Path, files: list[Path], are_images: bool) -> Splits | None:
    """Returns the splits at the first level of folders or files below `root` that has any."""
    paths = [file.parts[len(root.parts) :] for file in files]
    for depth in range(max(map(len, paths), default=0)):
        if are_images:
            by_name = _image_folder_splits(paths, depth)
        else:
            by_name = _file_splits({parts[: depth + 1][-1] for parts in paths})
        if by_name:
            return _group(files, [parts[: depth + 1] for parts in paths], by_name)
    # Images keep their names when they are dealt into new splits, so a folder's name outweighs theirs.
    if are_images and not parse_name(root.name).splits:
        by_name = _image_file_splits({parts[-1] for parts in paths})
        if by_name:
            return _group(files, paths, by_name)
    return None


def _group(files: list[Path], places: list[_Parts], by_name: Mapping[str, str]) -> Splits:
    # What lies beside a test split, and has no name of its own, is the training data.
    unnamed = "" if "train" in by_name.values() else "train"
    split_files = collections.defaultdict(list)
    split_places: dict[str, dict[_Parts, None]] = collections.defaultdict(dict)
    for file, place in zip(files, places, strict=True):
        split = by_name.get(place[-1], unnamed)
        split_files[split].append(file)
        split_places[split][place] = None
    paths = {split: [Path(*place) for place in each] for split, each in split_places.items()}
    split_files.pop("", None)
    strays = paths.pop("", [])
    return Splits(dict(split_files), paths, strays)


def _mentions(names: Collection[str]) -> dict[str, SplitName]:
    """Returns the names that mention a split."""
    parsed = {name: parse_name(name) for name in names}
    found = {name: each for name, each in parsed.items() if each.splits}
    # In `ab_test_train` beside `ab_test_val`, the first such word is a part of the dataset's name.
    first_words = {each.splits[0] for each in found.values()}
    if len(first_words) == 1 and all(len(each.splits) > 1 for each in found.values()):
        return {name: each._replace(splits=each.splits[1:]) for name, each in found.items()}
    return found


def _are_paired(found: Mapping[str, SplitName]) -> bool:
    """Whether two names differ only in their split, unlike `bullet_train` and `test_tube`."""
    distinct = {(each.split, each.rest) for each in found.values()}
    return len(distinct) > len({rest for _, rest in distinct})


def _file_splits(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each name that has one, or nothing if these names aren't those of splits."""
    found = _mentions(names)
    by_name = {name: each.split for name, each in found.items()}
    others = [name for name in names if name not in found]
    if len(names) < 2 or not found:
        return {}
    keys = {name.partition("=")[0].lower() for name in found if "=" in name}
    if keys and others:  # A partition by another column may have `train` among its values.
        are_splits = keys <= _PARTITION_KEYS or {"train"} < set(by_name.values())
    elif len(set(by_name.values())) > 1:
        are_splits = _are_paired(found) or len(others) <= len(found)
    else:
        other_rests = {"", *(parse_name(name).rest for name in others)}
        held_out = [name for name in found if is_held_out(name) and found[name].rest in other_rests]
        are_splits = bool(others and held_out)
    return by_name if are_splits else {}


def is_held_out(name: str) -> bool:
    """Whether a name has a word for data that must not be trained on."""
    return not _HELD_OUT_WORDS.isdisjoint(words_in(name))


def _image_folder_splits(paths: list[_Parts], depth: int) -> dict[str, str]:
    """Like `_file_splits`, for the folders at one depth. It asks for more, since they may be classes."""
    subfolders: dict[str, set[str]] = collections.defaultdict(set)
    for parts in paths:
        if len(parts) > depth + 1:
            subfolders[parts[depth]].update(parts[depth + 1 : -1][:1])
    found = _mentions(subfolders)
    by_name = {name: each.split for name, each in found.items()}
    others = subfolders.keys() - found.keys()
    if any(subfolders[name] & others for name in found if is_held_out(name)):
        return by_name  # As with test/cat beside cat.
    if len(set(by_name.values())) < 2:
        return {}
    hold_folders = any(subfolders[name] for name in found)
    if _are_paired(found):
        # A folder of unlabelled images is as likely to lie beside classes as beside splits.
        labelled = set(by_name.values()) - {"unlabeled", "pred"}
        are_splits = hold_folders or not others or (len(labelled) > 1 and len(others) <= len(found))
    else:
        has_bare_name = any(each.rest in ("", "images") for each in found.values())
        are_splits = not others and (hold_folders or has_bare_name)
    return by_name if are_splits else {}


def _image_file_splits(names: Collection[str]) -> dict[str, str]:
    """Like `_file_splits`, for images that are all named like `train_1.png` or `test_1.png`."""
    if not all(parse_name(name).splits for name in names):
        return {}
    found = _mentions(names)
    return {name: each.split for name, each in found.items()} if _are_paired(found) else {}


def choose_split(splits: Splits, wanted: str | None, path: Path, key: str, notes: list[str]) -> str:
    """Returns the split that was asked for, or else the one that the data's role leaves no doubt about.

    Args:
        splits: What `path` holds.
        wanted: The `split` option.
        path: What the user named.
        key: The argument or config key that the data was passed as, such as `train` or `data.eval.val`.
        notes: It gets a remark about what is left out without the user having asked.

    Raises:
        UsageError: There is no such split, or nothing says which is meant.
    """
    role = key.removeprefix("data.").removeprefix("eval.")
    name = parse_name(wanted or role)
    is_training_data_in_disguise = not wanted and "eval." in key and name.split == "train"
    if name.split not in splits.files or name.rest or is_training_data_in_disguise:
        held = listing(f"{split} ({listing(places, 2)})" for split, places in splits.places.items())
        if wanted:
            raise UsageError(f"{path} has no split {wanted!r}. Set `split` to one of these: {held}.", key)
        raise UsageError(
            f"{path} holds several splits: {held}. Set the `split` option to one of them, or give that "
            f"split's own path. If these aren't splits, set `split` to {ALL!r} to read everything.",
            key,
        )
    if not wanted:
        notes.append(
            f"it holds the splits {listing(splits.files)}, and only {name.split} is read. "
            f"Set `split` to choose another, or to {ALL!r} to read everything"
        )
    if splits.strays:
        notes.append(f"skipped what belongs to no split: {listing(splits.strays, 3)}")
    return name.split


def check_undivided(path: Path, root: Path, files: list[Path], wanted: str | None, key: str) -> list[str]:
    """Checks data that has no more than one split, and returns any remarks about it.

    Raises:
        UsageError: Its files don't all belong to the split that is `wanted`.
    """

    def all_belong_to(split: str) -> bool:
        paths = (file.parts[len(root.parts) - 1 :] for file in files)
        return all(any(parse_name(name).split == split for name in parts) for parts in paths)

    if wanted and not (parse_name(wanted).split and all_belong_to(parse_name(wanted).split)):
        raise UsageError(
            f"{path} has no split {wanted!r}, since it isn't divided into files or folders with names such "
            "as train and test. Remove the `split` option. To hold out a random part, use `data.split` in a "
            "config, or onward.split_data.",
            key,
        )
    may_surprise = "eval." in key and not wanted and path == root and not parse_name(root.name).splits
    if may_surprise and all_belong_to("train"):
        return ["it is used for evaluation, but holds only a train split"]
    return []

"""What an exported predictor says about itself: its classes, and how to prepare its inputs."""

import zipfile
from typing import IO, Any

from onward.data.readers.cells import MISSING
from onward.data.readers.dates import CYCLES
from onward.data.readers.notation import Rule
from onward.data.schema import Spec
from onward.data.sources import Encoding
from onward.logs.jsonl import to_json
from onward.train.classes import Classifier
from onward.version import __version__

FORMAT = 1
METADATA_NAME = "metadata.json"


def describe_predictor(
    encoding: Encoding, spec: Spec, classifier: Classifier | None, outputs: Any, has_preprocess: bool
) -> dict[str, Any]:
    """Returns the metadata that `docs/guides/exporting.md` lists. `outputs` has the predictor's shapes."""
    # TFRecord files have image settings even if they hold no images.
    has_images = "channels" in encoding and any(len(field.shape) >= 3 for field in spec.values())
    metadata = {
        "format": FORMAT,
        "onward": __version__,
        "classes": encoding.get("classes") or None,
        "outputs": None,
        "multi_label": False,
        "table": _describe_table(encoding) if encoding.get("reader") == "table" else None,
        "images": _describe_images(encoding) if has_images else None,
        "preprocess": has_preprocess,
    }
    shape = getattr(outputs, "shape", ())
    # A symbolic width is a length, and no number of classes.
    is_fixed = all(isinstance(size, int) for size in shape[1:])
    names = classifier.names(shape) if classifier and is_fixed else None
    if classifier and names:
        metadata["classes"] = names
        metadata["outputs"] = "logits" if classifier.gives_logits else "probabilities"
        metadata["multi_label"] = classifier.is_multi_label
    return metadata


def append_metadata(file: IO[bytes], metadata: dict[str, Any]) -> None:
    """Appends a ZIP archive. JAX reads a file from its start, and a ZIP reader from its end."""
    with zipfile.ZipFile(file, "w") as archive:
        member = zipfile.ZipInfo(METADATA_NAME)  # It has a fixed date, so equal exports have equal bytes.
        archive.writestr(member, to_json(metadata, indent=2) + "\n")


def _describe_table(encoding: Encoding) -> dict[str, Any]:
    return {
        "columns": [_describe_column(rule) for rule in encoding["inputs"]],
        "targets": [rule["name"] for rule in encoding["targets"]],
        "id": encoding["id"],
    }


def _describe_column(rule: Rule) -> dict[str, Any]:
    """A rule of format 2 has no `missing`, `decimal` or `unit`."""
    column = {"name": rule["name"], "missing": sorted(rule.get("missing", MISSING))}
    if "categories" in rule:
        return column | {"kind": "category", "categories": rule["categories"], "numeric": rule["numeric"]}
    column |= {"mean": rule["mean"], "std": rule["std"], "flagged": rule["flagged"]}
    if "cycles" in rule:
        periods = [CYCLES[cycle] for cycle in rule["cycles"]]
        return column | {"kind": "date", "periods": periods, "order": rule["order"]}
    return column | {"kind": "number", "decimal": rule.get("decimal") or ".", "unit": rule.get("unit", "")}


def _describe_images(encoding: Encoding) -> dict[str, Any]:
    return {
        "size": encoding["size"],
        "resize": encoding.get("resize") or "stretch",
        "channels": encoding["channels"] or 3,
        "pixel_range": encoding.get("pixel_range"),
    }

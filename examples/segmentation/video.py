"""Segments each video of a folder in the DAVIS layout from its first mask, with and without adaptation."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from adaptation import Settings, adapt, chances, fine_tune, pretrained, variations
from PIL import Image

import onward

WEIGHTS = "hf://timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"
LAYOUT = "JPEGImages/480p/<video>/00000.jpg beside Annotations/480p/<video>/00000.png"


@dataclasses.dataclass(frozen=True)
class Video:
    name: str
    frames: list[Path]
    masks: list[Path]  # The first must exist. Later ones are only for scoring.


def find_videos(data_dir: Path, names: list[str]) -> list[Video]:
    videos: dict[str, Video] = {}
    for root in (data_dir / "davis", data_dir / "DAVIS", data_dir):
        folders = [*root.glob("JPEGImages/480p/*"), *root.glob("JPEGImages/*/*"), *root.glob("JPEGImages/*")]
        for folder in filter(Path.is_dir, folders):
            frames = sorted(folder.glob("[!.]*.[jJpP][pPnN]*[gG]"), key=lambda file: (len(file.name), file))
            notes = root / "Annotations" / folder.relative_to(root / "JPEGImages")
            if frames:
                videos.setdefault(
                    folder.name, Video(folder.name, frames, [notes / f"{f.stem}.png" for f in frames])
                )
    if not videos:
        repair = "Unpack DAVIS 2016 from https://davischallenge.org there, or give another --data-dir."
        raise onward.UsageError(f"{data_dir} holds no {LAYOUT}. {repair}")
    for name in names or videos:
        if name not in videos:
            raise onward.UsageError(f"There is no video {name!r}. Choose from {', '.join(sorted(videos))}.")
        if not (first := videos[name].masks[0]).exists() or not read_mask(first).any():
            raise onward.UsageError(
                f"{first} must mark the object. Add it, or leave {name} out with --videos."
            )
    return [videos[name] for name in names or sorted(videos)]


def read_mask(file: Path) -> np.ndarray:
    """Several objects count as one."""
    picture = Image.open(file)
    return np.asarray(picture if picture.mode == "P" else picture.convert("L")) > 0


def resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))


def iou(mask: np.ndarray, truth: np.ndarray) -> float:
    return (mask & truth).sum() / union if (union := (mask | truth).sum()) else 1.0


def score(video: Video, predicted: Iterable[np.ndarray], out: Path) -> float:
    """Saves the later frames' masks at full size, and returns their mean IoU, or NaN without true ones."""
    size, ious = read_mask(video.masks[0]).shape[::-1], []
    out.mkdir(parents=True, exist_ok=True)
    for file, chance in zip(video.masks[1:], predicted, strict=True):
        mask = resized(chance, size) > 0.5
        Image.fromarray(mask).save(out / file.name)
        if file.exists():
            ious.append(iou(mask, read_mask(file)))
    return float(np.mean(ious)) if ious else np.nan


def segment(videos: list[Video], weights: str, settings: Settings, out: Path) -> None:
    trainer, results = pretrained(weights, settings), {}
    start = trainer.model
    for video in videos:
        truth = read_mask(video.masks[0])
        height, width = np.multiply(truth.shape, min(1, settings.size / min(truth.shape)))
        size = 16 * max(1, round(width / 16)), 16 * max(1, round(height / 16))  # The network's stride.
        frames = np.stack([Image.open(file).convert("RGB").resize(size) for file in video.frames])
        mask = resized(truth, size) > 0.5
        first = variations(frames[0], mask)

        fine_tune(trainer, start, first, settings)
        methods = {  # Each is computed as it is scored, so adapting, which changes the weights, comes last.
            "copied": (truth for _ in frames[1:]),
            "fine-tuned": (chances(trainer, frame) for frame in frames[1:]),
            "adapted": adapt(trainer, first, frames[1:], mask, settings),
        }
        results[video.name] = {
            name: score(video, each, out / name / video.name) for name, each in methods.items()
        }
        print(
            video.name,
            *(f"{name} {iou:.3f}" for name, iou in results[video.name].items()),
            sep="  ",
            flush=True,
        )
        (out / "iou.json").write_text(json.dumps(results, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True, help=f"holds {LAYOUT}")
    parser.add_argument("--videos", nargs="+", default=[], help="their names, if not all")
    parser.add_argument("--out", type=Path, default="runs/segmentation/video", help="for masks and scores")
    parser.add_argument("--weights", default=WEIGHTS, help="or a safetensors file")
    for field in dataclasses.fields(Settings):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=field.type, default=field.default, help=" "
        )
    options = parser.parse_args()
    settings = Settings(
        **{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    )
    try:
        segment(find_videos(options.data_dir, options.videos), options.weights, settings, options.out)
    except (onward.OnwardError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()

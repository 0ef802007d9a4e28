"""What the values in masks, 16-bit images and TFRecords mean, and later files that contradict it."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from tensorboard.summary.writer.record_writer import RecordWriter

import onward
from onward.data.readers import pixels, tfrecords
from tests.data.test_files import field, save

SIDE = 48
RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def disc(side=SIDE):
    image = Image.new("L", (side, side))
    ImageDraw.Draw(image).ellipse([side * 0.2, side * 0.25, side * 0.8, side * 0.7], 255)
    return image


WHITE = np.asarray(disc())
SHAPE = WHITE > 0
EMPTY = np.zeros_like(WHITE)
SOFT = np.asarray(disc(4 * SIDE).resize((SIDE, SIDE), Image.Resampling.BOX))


def with_masks(masks, folder="d", suffix="png", **options):
    for number, mask in enumerate(masks):
        save(Path(f"{folder}/images/{number:03}.png"), EMPTY)
        save(Path(f"{folder}/masks/{number:03}.{suffix}"), mask)
    return onward.load_data(folder, **options)


def marked(value, background=EMPTY):
    mask = background.copy()
    mask[1:5, 1:5] = value
    return mask


def drawn(colour, alpha):
    return np.dstack([np.full((SIDE, SIDE, 3), colour, np.uint8), alpha])


def as_jpeg(mask, quality):
    Image.fromarray(mask).save(file := io.BytesIO(), "jpeg", quality=quality)
    return np.asarray(Image.open(file))


SOFT_MASKS = {
    "box": SOFT,
    "lanczos": np.asarray(disc(3 * SIDE).resize((SIDE, SIDE), Image.Resampling.LANCZOS)),
    "enlarged": np.asarray(disc(SIDE // 4).resize((SIDE, SIDE), Image.Resampling.BILINEAR)),
    "blurred": np.asarray(disc().filter(ImageFilter.GaussianBlur(3))),
    "once a poor jpeg": as_jpeg(WHITE, 40),
    "once a good jpeg": as_jpeg(WHITE, 95),
}


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_edges_are_cut_at_half(name):
    mask = SOFT_MASKS[name]
    assert (with_masks([mask, EMPTY, WHITE])[:]["y"] == [mask > 127, EMPTY, SHAPE]).all()


@pytest.mark.parametrize(
    ("mask", "suffix", "expected"),
    [
        (WHITE, "jpg", SHAPE),
        (WHITE, "jfif", SHAPE),
        (np.dstack([WHITE] * 3), "JPG", SHAPE),
        (SHAPE, "png", SHAPE),
        (WHITE.astype(np.uint16) * 257, "png", SHAPE),
        (SOFT.astype(np.uint16) * 257, "png", SOFT > 127),
        (SOFT.astype(np.float32) / 255, "tif", SOFT > 127),
        (disc().quantize(2), "png", SHAPE),
        (SOFT, "gif", SOFT > 127),
        (drawn(0, WHITE), "png", SHAPE),
        (drawn(255, WHITE), "png", SHAPE),
        (drawn((255, 0, 0), WHITE // 2), "png", SHAPE),
        (drawn(0, SOFT), "png", SOFT > 127),
        (np.dstack([EMPTY, WHITE]), "png", SHAPE),
        (np.dstack([SOFT] * 4), "png", SOFT > 127),
        (drawn(np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3)), WHITE), "png", SHAPE),
        (drawn(WHITE[..., None], EMPTY + 255), "png", SHAPE),
        (drawn(0, marked(2, WHITE // 255)), "png", marked(2, WHITE // 255)),
        (drawn(3, WHITE), "png", SHAPE * 3),
    ],
)
def test_a_mask_is_the_same_however_it_was_saved(mask, suffix, expected):
    assert (with_masks([mask], suffix=suffix)[0]["y"] == expected).all()


@pytest.mark.parametrize("colour", [0, 255, (0, 0, 255)])
def test_a_transparent_mask_may_be_empty_or_full(colour):
    alphas = np.array([EMPTY, EMPTY + 255, WHITE])
    assert (with_masks([drawn(colour, alpha) for alpha in alphas])[:]["y"] == (alphas > 0)).all()


def outlined(value):
    """As in Pascal VOC, where 255 marks the unlabelled outline of each object."""
    return np.where(SHAPE, value, np.asarray(disc().filter(ImageFilter.MaxFilter(3)))).astype(np.uint8)


@pytest.mark.parametrize("mask", [marked(3, WHITE), marked(128, WHITE), outlined(1), outlined(150)])
def test_a_class_that_one_mask_holds_is_kept(mask):
    data = with_masks([WHITE] * 65 + [mask] + [WHITE] * 4)
    assert (data[65]["y"] == mask).all() and (data[0]["y"] == WHITE).all()
    assert "read as class numbers" in data.encoded(None).notes[0]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([SOFT, marked(3)], r"000\.png looks like .* soft edges, but \S+001\.png"),
        ([np.where(SHAPE, 255, outlined(0) // 2)], "may be soft edges or classes"),
        ([SOFT, marked(3, SOFT)], r"001\.png seems to hold class numbers"),
        ([WHITE, WHITE // 255], "mark their pixels with 1"),
    ],
)
def test_masks_that_could_mean_two_things_are_refused_until_an_option_settles_it(masks, message):
    with pytest.raises(onward.UsageError, match=f"{message}.*`binary`.*`threshold`"):
        with_masks(masks)[0]
    masks = np.array(masks)
    assert (onward.load_data("d", binary=False)[:]["y"] == masks).all()
    assert (onward.load_data("d", binary=True)[:]["y"] == (masks > 0)).all()
    assert (onward.load_data("d", threshold=200)[:]["y"] == (masks > 200)).all()


@pytest.mark.parametrize("mask", [WHITE // 255, marked(255, WHITE // 2)])
def test_classes_in_a_jpeg_are_refused(mask):
    with pytest.raises(onward.UsageError, match=r"JPEG doesn't keep class numbers.*`threshold`"):
        with_masks([mask], suffix="jpg")[0]


def test_masks_in_several_colours_are_not_merged():
    with pytest.raises(onward.UsageError, match=r"001\.png is drawn in the colour \[0, 255, 0\]"):
        with_masks([drawn((255, 0, 0), WHITE), drawn((0, 255, 0), WHITE)])[:]


@pytest.mark.parametrize(("usual", "odd"), [(WHITE, marked(3)), (SOFT, marked(3)), (WHITE // 255, WHITE)])
def test_a_mask_outside_of_the_survey_cannot_contradict_it(usual, odd, monkeypatch):
    monkeypatch.setattr(pixels, "_MOST_SURVEYED", 2)
    data = with_masks([usual, odd, usual])
    assert data[0]["y"].max() == 1
    with pytest.raises(onward.UsageError, match=r"001\.png has the values .*`binary`"):
        data[1]


def test_a_later_soft_mask_is_read_like_the_sharp_training_masks():
    encoding = with_masks([WHITE], "train").own_encoding()
    assert (with_masks([SOFT], "val").encoded(encoding).example(0)["y"] == (SOFT > 127)).all()


def deep_images(arrays, folder="d", suffix="png", **options):
    for number, array in enumerate(arrays):
        save(Path(f"{folder}/{number}.{suffix}"), array)
    return onward.load_data(folder, channels=1, **options)


@pytest.mark.parametrize(("factor", "white"), [(4, 255), (16, 1023), (60, 4095), (257, 65535), (1000, 65535)])
def test_16_bit_images_share_the_range_of_their_sensor(factor, white):
    arrays = np.array([RAMP * factor, RAMP // 2 * factor])
    assert (deep_images(arrays)[:]["x"][..., 0] == (arrays / white * 255).round()).all()


@pytest.mark.parametrize("array", [RAMP * 3 + 29_000, RAMP.astype(np.int32) * 30 - 1000])
def test_a_narrow_band_or_negative_values_keep_their_detail(array):
    data = deep_images([array], suffix="tif")
    assert (np.diff(data[0]["x"].ravel().astype(int)) > 0).all()
    assert "`pixel_range`" in data.encoded(None).notes[0]


def test_a_hot_pixel_that_widens_the_range_gets_a_notice():
    hot = np.tile(RAMP * 4, (2, 2))
    hot[0, 0] = 65535
    assert "few gray levels" in deep_images([hot]).encoded(None).notes[0]


def test_a_later_image_cannot_contradict_the_range():
    narrow = deep_images([RAMP * 4], "narrow")
    wide = deep_images([RAMP * 60], "wide")
    shallow = deep_images([RAMP.astype(np.uint8)], "shallow")
    with pytest.raises(onward.UsageError, match=r"from 0 to 3780, but .* 0 to 255\. Set `pixel_range`"):
        wide.encoded(narrow.own_encoding()).example(0)
    with pytest.raises(onward.UsageError, match=r"no range was learned.*`pixel_range`"):
        narrow.encoded(shallow.own_encoding()).example(0)
    given = onward.load_data("wide", pixel_range=(0, 255)).encoded(narrow.own_encoding())
    assert (given.example(0)["x"][..., 0] == np.minimum(RAMP * 60, 255)).all()


def test_floating_point_images_need_a_range():
    with pytest.raises(onward.UsageError, match=r"floating-point.*`pixel_range`"):
        deep_images([RAMP.astype(np.float32) / 255], suffix="tif")[0]
    assert (onward.load_data("d", pixel_range=[0, 1])[0]["x"][..., 0] == RAMP).all()
    with pytest.raises(onward.UsageError, match="pixel_range: expected the value of black and then"):
        onward.load_data("d", pixel_range=[1, 1])


def test_16_bit_colours_that_would_lose_their_detail_are_refused():
    def write_png(values):  # Pillow can't write one.
        rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
        chunks = [
            b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(rows),
            b"IEND",
        ]
        framed = [
            struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
        ]
        Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))

    write_png(RAMP * 1024)
    assert (onward.load_data(".")[0]["x"][..., 1] == RAMP * 4).all()
    write_png(RAMP * 60)
    with pytest.raises(onward.UsageError, match=r"16-bit colour image .*`pixel_range`"):
        onward.load_data(".")[0]


def test_an_encoding_of_format_2_reads_as_it_did():
    old = {"reader": "images", "classes": None, "size": None, "channels": 1, "binary": True}
    data = with_masks([SOFT, drawn(0, WHITE), marked(3)])
    assert (
        np.array([data.encoded(old).example(n)["y"] for n in range(3)]) == [SOFT > 0, EMPTY, marked(1)]
    ).all()
    with_masks([marked(1), WHITE], "wrapped/d")
    assert (onward.load_data("wrapped").encoded(old).example(0)["y"] == marked(1, SHAPE)).all()
    deep_images([RAMP * 60], "scans/all/a")
    example = onward.load_data("scans").encoded(old | {"classes": ["all"], "binary": None}).example(0)
    assert (example["x"][..., 0] == (RAMP * 60 / 257).round()).all() and example["y"] == 0


def test_a_missing_pillow_is_named_with_its_extra(monkeypatch):
    data = deep_images([RAMP])
    for module in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(onward.UsageError, match=r"needs PIL.*`files` extra"):
        data.encoded({"reader": "images", "classes": [], "size": None, "channels": 1}).example(0)


def records(features, **options):
    with Path("a.tfrecord").open("wb") as file:
        for feature in features:
            entries = field(1, field(1, b"n") + field(2, floats(7)))
            if feature is not None:
                entries += field(1, field(1, b"box") + field(2, feature))
            RecordWriter(file).write(field(1, entries))
    return onward.load_data("a.tfrecord", **options)


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))


@pytest.mark.parametrize(("usual", "odd"), [((1,), (1, 2)), ((1,), ()), ((1, 2), (1, 2, 3))])
def test_a_list_whose_length_rarely_differs_is_padded(usual, odd):
    data = records([floats(*usual)] * 301 + [floats(*odd)] + [floats(*usual)] * 300, rename={"box": "x"})
    spec = onward.data_spec(data)
    assert spec["x"].ragged and spec["n"].shape == ()
    assert data[0]["x"].tolist() == list(usual) and data[301]["x"].tolist() == list(odd)


def test_an_empty_list_may_be_left_out_or_have_no_type():
    rows = records([floats(1, 2), b"", None])[:]["box"]
    assert [(len(row), row.dtype) for row in rows] == [(2, np.float32), (0, np.float32), (0, np.float32)]


def test_a_record_outside_of_the_survey_cannot_contradict_it(monkeypatch):
    monkeypatch.setattr(tfrecords, "_MOST_SURVEYED", 2)
    features = [floats(1), floats(1, 2), floats(1)]
    data = records(features)
    with pytest.raises(onward.UsageError, match=r"record 1 .* 2 values for 'box'.*`lists: \[box\]`"):
        data[1]
    assert onward.data_spec(records(features, lists="box"))["box"].ragged
    old = {"reader": "tfrecord", "scalars": ["box", "n"], "rename": None, "size": None, "channels": None}
    assert [data.encoded(old).example(n)["box"].shape for n in range(2)] == [(), (2,)]


def test_16_bit_images_in_records_keep_their_detail():
    Image.fromarray(RAMP * 4).save(file := io.BytesIO(), "png")
    assert (records([field(1, field(1, file.getvalue()))])[0]["box"][..., 0] == RAMP * 4).all()

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import onward
from tests.examples import made_up
from tests.support import logged


class Recorder:
    """Stands in for a trainer. It predicts a frame's first channel as its logits, and notes each step."""

    def __init__(self):
        self.steps = []

    def predict(self, data, **_):
        return data["x"][..., 0]

    def step(self, batch, **options):
        self.steps.append((batch, options))


def test_both_layouts_of_the_nuclei_give_the_same_disjoint_parts(example, tmp_path):
    nuclei = example("segmentation/nuclei")
    with pytest.raises(onward.UsageError, match=r"BBBC038.*--data-dir"):
        nuclei.nuclei("train", tmp_path)
    made_up.nuclei(tmp_path / "folders/nuclei", count=10)
    images, masks = nuclei.read(tmp_path / "folders")
    np.savez(tmp_path / "all_96x96.npz", images=images, masks=masks)
    one, other = (
        np.concatenate([nuclei.nuclei(part, folder)["x"] for part in ("train", "val", "test")])
        for folder in (tmp_path, tmp_path / "folders")
    )
    assert (one == other).all() and np.unique(one, axis=0).shape == one.shape == (10, 96, 96, 3)


def test_a_click_goes_into_the_largest_error(example):
    truth, guess, seen = made_up.disc((32, 32), 8, 8, 3), made_up.disc((32, 32), 20, 22, 6), []

    class Stubborn:
        def predict(self, data, **_):
            seen.append(data["x"][0].copy())
            return guess[None] - 0.5

    example("segmentation/clicks").corrected(Stubborn(), {"x": np.zeros((1, 32, 32, 2)), "y": truth[None]}, 2)
    assert [np.argwhere(x == 4).tolist() for x in seen] == [[[8, 8, 0]], [[8, 8, 0], [20, 22, 1]]]


def test_adaptation_labels_what_is_plain_and_pauses_while_the_object_is_lost(example):
    adaptation, trainer = example("segmentation/adaptation"), Recorder()
    settings = adaptation.Settings(
        online_steps=15, online_lr=1e-5, online_weight=0.05, erosion=0.02, distance=0.2
    )
    thing, doubt, far = (made_up.disc((100, 100), *each) for each in [(30, 30, 10), (30, 45, 3), (80, 80, 5)])
    frame = np.select([thing | far, doubt], [3.6, 3.4], -9)[..., None]  # 0.97 is a logit of 3.48.
    frames = np.stack([frame, np.full_like(frame, -9), frame])

    chances = list(adaptation.adapt(trainer, itertools.repeat("first"), frames, thing, settings))
    assert ((chances[0] > 0.5) == thing | doubt).all() and ((chances[2] > 0.5) == thing | doubt | far).all()
    assert [batch == "first" for batch, _ in trainer.steps] == [False, True, True, True, True] * 3 * 2
    for batch, options in trainer.steps:
        assert options == {"lr": 1e-5, "loss_weight": 1 if batch == "first" else 0.05}
    labels = trainer.steps[0][0]["y"][0]
    assert ((labels == 1) == thing).all() and (labels[far] == 0).all() and (labels[doubt] == 255).all()
    assert labels[30, 56:61].tolist() == [
        255,
        255,
        0,
        0,
        0,
    ]  # The radius, less the erosion, plus the distance.


def test_videos_are_found_in_any_davis_layout_and_scored_without_their_first_frame(example, tmp_path):
    video = example("segmentation/video")
    with pytest.raises(onward.UsageError, match="holds no JPEGImages"):
        video.find_videos(tmp_path, [])
    made_up.davis(tmp_path / "DAVIS")
    for kind in ("JPEGImages", "Annotations"):
        (tmp_path / "DAVIS" / kind / "480p").rename(tmp_path / "DAVIS" / kind / "Full-Resolution")
    [ball] = video.find_videos(tmp_path, [])
    (ball.frames[0].parent / "._00000.jpg").touch()
    assert video.find_videos(tmp_path / "DAVIS", ["ball"]) == [ball]

    palette = Image.fromarray(2 * video.read_mask(ball.masks[1]).astype("u1"))
    palette.putpalette([255, 255, 255, 0, 0, 0, 0, 0, 0])
    palette.save(ball.masks[1])
    ball.masks[3].unlink()
    guess, truth = made_up.disc((48, 66), 24, 26, 12), made_up.disc((48, 66), 24, 32, 12)
    expected = (1 + (guess & truth).sum() / (guess | truth).sum()) / 2
    assert video.score(ball, [guess] * 3, tmp_path / "out") == pytest.approx(expected)
    assert (video.read_mask(tmp_path / "out/00003.png") == guess).all()

    with pytest.raises(onward.UsageError, match=r"no video 'bal'. Choose from ball"):
        video.find_videos(tmp_path, ["bal"])
    ball.masks[0].unlink()
    with pytest.raises(onward.UsageError, match=r"00000.png must mark the object"):
        video.find_videos(tmp_path, [])


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_resnet_computes_what_pytorch_does(example):
    torch = pytest.importorskip("torch")
    adaptation, weights, F = example("segmentation/adaptation"), made_up.resnet18(), torch.nn.functional
    given = {name: torch.tensor(array) for name, array in weights.items()}

    def layer(x, conv, norm, stride):
        kernel = given[f"{conv}.weight"]
        statistics = (given[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2), *statistics)

    images = np.random.default_rng(0).uniform(0, 255, (1, 32, 48, 3))
    x = (
        torch.tensor((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
        .float()
        .permute(0, 3, 1, 2)
    )
    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in (1, 2, 3) for block in (0, 1)):
        stride = 2 if f"{at}.downsample.0.weight" in given else 1
        change = layer(layer(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2", 1)
        x = (change + (layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x)).relu()
    trainer = adaptation.pretrained(weights, adaptation.Settings())
    ours = trainer.predict(images, lambda model, batch: model.backbone(batch)[-1])
    np.testing.assert_allclose(ours, x.permute(0, 2, 3, 1).numpy(), atol=0.02)


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_segments_nuclei_clicked_objects_and_videos(run_example, example, tmp_path):
    made_up.nuclei(tmp_path / "data/nuclei")
    for name in ("ball", "twin"):
        made_up.davis(tmp_path / "data/davis", name)
    commit = example("segmentation/video").WEIGHTS.partition("@")[2]
    (snapshot := tmp_path / "hub/models--timm--resnet18.a1_in1k/snapshots" / commit).mkdir(parents=True)
    safetensors.numpy.save_file(made_up.resnet18(), snapshot / "model.safetensors")

    runs, _ = run_example("segmentation")
    assert logged(runs / "nuclei")[-1]["test/iou"] > 0.7
    assert logged(runs / "clicks")[-1]["test/iou_10_clicks"] > 0.5
    ball, twin = json.loads((runs / "video/iou.json").read_text()).values()
    assert min(ball["fine-tuned"], ball["adapted"]) > 0.7 > ball["copied"]
    assert twin == ball  # Nothing of one video's training reaches the next.

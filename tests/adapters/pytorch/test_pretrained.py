"""`model: hf://...` and a local folder, with the real Hub client against a server on loopback."""

import hashlib
import http.server
import json
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import onward
from tests.adapters.pytorch import families
from tests.support import ONWARD, fingerprint_of, finish, logged, near, record_of, start

CONFIG = """\
model: base
loss: onward.losses:Sequence
data: {train: tokens.npz, batch_size: 4}
duration: 2
"""
TOKENS = np.random.default_rng(0).integers(families.VOCABULARY, size=(4, 7))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    families.build("llama").to(torch.bfloat16).save_pretrained("base")
    np.savez("tokens.npz", x=TOKENS[:, :-1], y=TOKENS[:, 1:])
    Path("config.yaml").write_text(CONFIG)
    return tmp_path


def loss_of(source):
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.item()


def test_a_folder_is_loaded_in_float32_with_its_own_head(folder, onward_cli):
    onward_cli("train", "config.yaml", "--out", "run")
    assert logged("run")[0]["train/loss"] == near(loss_of("base"))
    model = onward.load_run("run").model
    assert isinstance(model, hf.LlamaForCausalLM) and model.dtype == torch.float32


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("task", "labels", "loss", "outputs"),
    [
        ("text-classification", [0, 4, 1, 1], "Classification", 5),
        ("text-classification", [0.5, 4, 1, 1], "Regression", 1),
        ("token-classification", TOKENS[:, 1:] % 3, "Sequence", 3),
    ],
)
def test_the_head_is_sized_from_the_labels(task, labels, loss, outputs, folder, onward_cli):
    np.savez("labelled.npz", x=TOKENS[:, :-1], y=labels)
    overrides = [f"model.task={task}", f"loss=onward.losses:{loss}", "data.train=labelled.npz"]
    onward_cli("train", "config.yaml", *overrides, "--out", "run")
    onward_cli("resume", "run", "duration=3")
    Path("labelled.npz").unlink()
    assert onward.load_run("run").predict({"x": TOKENS[:, :-1]}).shape[-1] == outputs


def test_without_labels_the_number_of_classes_is_asked_for(folder, onward_cli):
    overrides = ["model.task=text-classification", "loss.target=label"]
    assert "as in `num_labels: 3`" in onward_cli("train", "config.yaml", *overrides, code=2).err


@pytest.mark.slow
def test_an_image_classifier_gets_a_head_for_the_folders_and_its_own_normalization(folder, onward_cli):
    families.build("vit").save_pretrained("vit")
    settings = {"image_mean": [0.1, 0.5, 0.9], "image_std": [0.5, 0.2, 0.3], "do_resize": False}
    processor = {"image_processor_type": "ViTImageProcessor", **settings}
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))
    images = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    for number, image in enumerate(images):
        Path("photos", "abc"[number // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("photos", "abc"[number // 2], f"{number}.png"))
    overrides = ["model={source: vit, task: image-classification}", "data.train=photos"]
    for out in ("run", "twin"):
        onward_cli("train", "config.yaml", *overrides, "loss=onward.losses:Classification", "--out", out)
    assert fingerprint_of("run") == fingerprint_of("twin")

    trainer = onward.load_run("run")
    assert trainer.model.config.id2label == {0: "a", 1: "b", 2: "c"}
    pixels = hf.AutoImageProcessor.from_pretrained("vit")(list(images), return_tensors="pt")
    np.testing.assert_allclose(trainer.predict("photos"), trainer.model(**pixels).logits.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.task=text-clasification", "Did you mean 'text-classification'"),
        ("model.attention_droput=0.1", "a llama model has no such setting. Did you mean 'attention_dropout'"),
        ("model.source=bass", "bass is neither a folder nor an address on the Hugging Face Hub"),
        ("model=hf://team/net/model.safetensors", "Write hf://owner/name"),
        ("model={source: null}", "model.source: expected text"),
    ],
)
def test_mistakes_in_a_pretrained_model(override, message, folder, onward_cli):
    assert message in onward_cli("train", "config.yaml", override, code=2).err
    assert not Path("runs").exists()


REMOTE_CODE = """\
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path("it-ran").touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def environment(folder, **variables):
    clean = {name: value for name, value in os.environ.items() if not re.search("(?i)proxy|^HF_", name)}
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_HOME": str(folder / "cache")}
    return clean | quiet | variables


@pytest.mark.slow
def test_remote_code_runs_only_when_it_is_trusted(folder, onward_cli):
    config = json.loads(Path("base/config.json").read_text())
    own = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": own}
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/own.py").write_text(REMOTE_CODE)
    assert "add `trust_remote_code: true`" in onward_cli("train", "config.yaml", code=2).err
    assert not Path("it-ran").exists()
    # The library keeps such code in its cache, whose place is fixed when it is imported.
    trusting = ["model.trust_remote_code=true", "--out", "run"]
    finish(start(*ONWARD, "train", "config.yaml", *trusting, env=environment(folder, HF_HUB_OFFLINE="1")))
    assert Path("it-ran").exists() and record_of("run")["state"] == "finished"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `team/net`, whose commits are folders. The server's `main` is one of them."""

    def do_GET(self):
        self.server.requests.append(self.path)
        match = re.fullmatch(r"/team/net/resolve/(\w+)/([\w.]+)", self.path)
        commit = match[1].replace("main", self.server.main) if match else self.server.main
        file = Path(commit, match[2]) if match else None
        content = file.read_bytes() if file and file.exists() else b""
        self.send_response(200 if content else 404)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", len(content))
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_a_run_keeps_its_revision_when_the_hub_moves_on_and_then_needs_no_network(folder):
    first, second = "a" * 40, "b" * 40
    Path("base").rename(first)
    families.llama(num_hidden_layers=1).save_pretrained(second)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = environment(folder, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}")

        def train(*overrides):
            server.requests = []
            command = ["train", "config.yaml", "model=hf://team/net", "--out", "run", *overrides]
            finish(start(*ONWARD, *command, env=variables))

        server.main = first
        train()
        server.main = second
        train("duration=3")
        server.shutdown()
    assert server.requests == []
    assert record_of("run")["settings"]["model.source"] == f"hf://team/net@{first}"
    assert logged("run")[0]["train/loss"] == near(loss_of(first)) and len(logged("run")) == 3

"""Warm starts from a model that is split over several safetensors files."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import onward
from tests.support import weights_of

INDEX = "model.safetensors.index.json"
SHARDS = {"body.w": "model-1.safetensors", "body.b": "model-1.safetensors", "head": "parts/2.safetensors"}


def make_trainer():
    model = {"body": {"w": np.zeros(3, np.float32), "b": np.zeros(3, np.float32)}, "head": np.zeros(3, "f4")}
    return onward.Trainer(model, lambda model, batch: 0.0)


def write_model(folder, dtype=np.float32):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=3).astype(dtype) for name in SHARDS}
    (folder / "parts").mkdir(parents=True)
    for file in set(SHARDS.values()):
        save_file({name: array for name, array in arrays.items() if SHARDS[name] == file}, folder / file)
    write_index(folder, SHARDS)
    return {name.replace(".", "/"): array.astype(np.float32).tolist() for name, array in arrays.items()}


def write_index(folder, shards):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 36}, "weight_map": shards}))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["", INDEX])
def test_a_folder_or_its_index_loads_every_shard(name, dtype, tmp_path):
    expected = write_model(tmp_path, dtype)
    trainer = make_trainer()
    report = trainer.warm_start(tmp_path / name, verbose=0)
    assert (report.missing, report.unused) == ([], [])
    assert {name: array.tolist() for name, array in weights_of(trainer).items()} == expected


def test_the_index_decides_between_shards_and_an_unlisted_array_is_reported(tmp_path):
    expected = write_model(tmp_path)
    save_file({"head": np.ones(3), "body.w": np.ones(3), "extra": np.ones(1)}, tmp_path / SHARDS["head"])
    trainer = make_trainer()
    assert trainer.warm_start(tmp_path, verbose=0).unused == ["extra"]
    assert weights_of(trainer)["body/w"].tolist() == expected["body/w"]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (SHARDS | {"head": "../outside.safetensors"}, "outside its folder"),
        (SHARDS | {"head": "parts/../../outside.safetensors"}, "outside its folder"),
        (SHARDS | {"head": "HOME/outside.safetensors"}, "outside its folder"),
        (SHARDS | {"head": "model-3.safetensors"}, "aren't in its folder: model-3.safetensors"),
        (SHARDS | {"head": "a\0b"}, "aren't in its folder"),
        (SHARDS | {"head": "parts"}, "aren't in its folder"),
        (SHARDS | {"head": "model-1.safetensors"}, "missing from their shards: head from model-1"),
        (SHARDS | {"head": INDEX}, "can't be read as safetensors"),
        (SHARDS | {"head": 2}, "needs a `weight_map`"),
        (["head"], "needs a `weight_map`"),
    ],
)
def test_a_bad_index_is_explained(shards, message, tmp_path):
    folder = tmp_path / "model"
    write_model(folder)
    save_file({"head": np.ones(3)}, tmp_path / "outside.safetensors")
    write_index(folder, json.loads(json.dumps(shards).replace("HOME", str(tmp_path))))
    with pytest.raises(onward.UsageError, match=f"warm_start.source: .*{message}"):
        make_trainer().warm_start(folder)


@pytest.mark.parametrize("content", ['{"weight_map": {"he', "[]", '{"hidden_size": 8}', "[" * 100_000])
def test_json_that_is_no_index_is_explained(content, tmp_path):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(onward.UsageError, match="isn't an index of safetensors shards"):
        make_trainer().warm_start(tmp_path / "config.json")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["jax", "torch"])
def test_a_pytorch_model_loads_the_shards_that_transformers_wrote_with_either_layout(layout, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(config)
    source = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    source.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    trainer = onward.Trainer(target, lambda model, batch: 0.0)
    assert trainer.warm_start(tmp_path, layout=layout, verbose=0).unused == []
    loaded = trainer.model.state_dict()
    for name, tensor in source.state_dict().items():
        assert torch.equal(loaded[name], tensor.float()), name

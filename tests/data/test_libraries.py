"""The data sets of PyTorch, Hugging Face and Grain. `make test-all` installs them."""

import os

import numpy as np
import pytest

import onward
from tests.support import blobs, line_trainer, same_bits

pytestmark = pytest.mark.slow
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

X, Y = blobs(40).values()
ROWS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]


def fit(data, stops=(14,), out=None, trainer=None, **options):
    for stop in stops:
        trained = line_trainer(**trainer or {})
        trained.fit(data(), batch_size=8, duration=stop, out=out, **options)
    return trained.model


def torch_rows():
    import torch

    return torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))


def hub_rows():
    import datasets

    return datasets.Dataset.from_dict({"x": X, "y": Y, "note": ["text"] * 40})


def grain_rows():
    import grain

    return grain.MapDataset.source(ROWS)


def named(example):
    return example if isinstance(example, dict) else dict(zip("xy", example, strict=True))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("data", [torch_rows, hub_rows, grain_rows])
def test_an_indexed_data_set_trains_like_arrays(data, workers):
    assert same_bits(fit(data, trainer={"preprocess": named}, workers=workers), fit(lambda: blobs(40)))


def test_pytorchs_own_generator_follows_the_step_in_workers_and_after_a_resume(tmp_path):
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {"x": torch.tensor(X[index]) + torch.rand(4), "y": Y[index]}

    before = torch.get_rng_state()
    assert same_bits(fit(Noisy), fit(Noisy, (5, 14), tmp_path, workers=1))
    assert torch.equal(torch.get_rng_state(), before)


def torch_stream():
    import torch

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (ROWS[index] for index in torch.randperm(40))

    return Rows()


STREAMS = {  # And whether its own state is enough.
    "pytorch": (torch_stream, False),
    "hugging face": (
        lambda: hub_rows().to_iterable_dataset(num_shards=3).filter(lambda row: row["y"] != 1),
        True,
    ),
    "its shuffle buffer": (
        lambda: hub_rows().to_iterable_dataset().shuffle(seed=0, buffer_size=9).map(dict),
        False,
    ),
    "grain": (lambda: grain_rows().shuffle(seed=0).filter(lambda row: row["y"] != 1).to_iter_dataset(), True),
    "its endless map": (lambda: grain_rows().shuffle(seed=0).repeat(), True),
    "its iterator": (lambda: iter(grain_rows().shuffle(seed=0).repeat().to_iter_dataset()), True),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_exactly(name, tmp_path, capsys):
    data, has_state = STREAMS[name]
    assert same_bits(fit(data, (2, 5, 9, 14), tmp_path, workers={"count": 1, "kind": "thread"}), fit(data))
    assert ("Replaying" in capsys.readouterr().err) != has_state


def test_hugging_face_text_and_ragged_tokens():
    import datasets

    data = datasets.Dataset.from_dict(
        {"id": ["a", "b"], "words": [["x", "y"], ["z"]], "tokens": [[4, 5], [6]]}
    )
    trainer = onward.Trainer(
        {"w": 0.0}, lambda model, batch: onward.mean(batch["tokens"], batch["tokens_mask"])
    )
    table = trainer.evaluate_examples(data)
    assert (table["id"].tolist(), table["loss"].tolist()) == (["a", "b"], [4.5, 6])
    with pytest.raises(onward.UsageError, match=r"Choose one, as in data\['train'\]"):
        trainer.evaluate(datasets.DatasetDict(train=data))


def test_a_loader_and_a_filtered_map_are_explained():
    import torch

    with pytest.raises(onward.UsageError, match="Pass the loader's dataset"):
        fit(lambda: torch.utils.data.DataLoader(torch_rows()))
    with pytest.raises(onward.UsageError, match="to_iter_dataset"):
        fit(lambda: grain_rows().filter(lambda row: np.False_))

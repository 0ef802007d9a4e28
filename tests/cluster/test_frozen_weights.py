"""A group of processes stores, restores and repairs the frozen weights that are split among them."""

import numpy as np
import pytest

import onward
from tests.cluster.groups import train
from tests.support import blobs, finish, flip_a_byte

JOB = """
import numpy as np

def model(scale=1.0):
    body = np.arange(4 * 1024, dtype=np.float32).reshape(4, 1024) * scale / 1e5
    return {"body": body, "head": np.zeros(1024, np.float32)}

def loss(model, batch):
    return (batch["x"] @ model["body"] @ model["head"] - batch["y"]) ** 2
"""

CONFIG = """
duration: 2
model: job.py:model
loss: job.py:loss
freeze: body
data: {train: train.npz, batch_size: 8}
optimizer: {name: adam, lr: 0.001}
sharding: fsdp
checkpoint: {every: 1}
"""


@pytest.mark.slow
def test_a_group_stores_its_frozen_weights_once_and_repairs_them(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "config.yaml").write_text(CONFIG)
    np.savez(tmp_path / "train.npz", **blobs())
    finish(train(tmp_path, "--processes", 2))
    [store] = (tmp_path / "run/frozen").iterdir()
    flip_a_byte(store)

    other_model = ["model={use: job.py:model, scale: 2}", "--accept-changes"]
    _, err = finish(train(tmp_path, "--processes", 2, "duration=4", *other_model), code=1)
    assert "The model starts with other values" in err and "Traceback" not in err

    _, err = finish(train(tmp_path, "--processes", 2, "duration=4"))
    assert err.count("written again from the model") == 1
    assert list((tmp_path / "run/frozen").iterdir()) == [store]
    body = onward.load_weights(tmp_path / "run", 4)["body"]
    np.testing.assert_array_equal(body.ravel(), np.arange(4 * 1024, dtype=np.float32) / 1e5)

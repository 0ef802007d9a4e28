"""A path is never read as a pattern."""

import numpy as np
import pytest
from orbax.checkpoint import v1

import onward
from onward.checkpoint import orbax_store
from tests.support import blobs, fingerprint_of, line_trainer, saved_steps


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["tries [v2]", "lr=[1,2]*", "what?", "a**b"])
def test_a_run_and_its_mirror_work_under_any_folder_name(name, tmp_path):
    def fit(out, duration, mirror=None):
        checkpoint = {"every": 1, "keep": 1, "mirror": mirror and str(mirror)}
        line_trainer().fit(
            blobs(), batch_size=8, duration=duration, out=out, checkpoint=checkpoint, verbose=0
        )

    home = tmp_path / name
    fit(tmp_path / "plain", 3)
    fit(home / "first", 2, home / "mirror")
    fit(home / "second", 3, home / "mirror")
    assert fingerprint_of(home / "second") == fingerprint_of(tmp_path / "plain")
    assert saved_steps(home / "second") == [3]
    assert len(list((home / "mirror/checkpoints").iterdir())) == 1
    assert (
        onward.load_weights(home / "mirror")["w"].tolist()
        == onward.load_weights(tmp_path / "plain")["w"].tolist()
    )


def test_arrays_that_an_earlier_release_saved_under_brackets_are_recovered(tmp_path):
    folder = tmp_path / "[v2]" / "arrays"
    folder.parent.mkdir()
    arrays = {"0": np.arange(5000.0), "1": np.ones(2, np.int32)}
    orbax_store._in_own_thread(v1.save, folder, arrays)  # It gave Orbax the path as it was.
    assert not (folder / "state/manifest.ocdbt").exists()
    reader = orbax_store.ArrayReader(folder.rename(tmp_path / "moved"))
    for name, array in arrays.items():
        assert reader.read(name, ()).tolist() == array.tolist()


@pytest.mark.slow
def test_a_mirror_with_brackets_works_on_another_file_system(tmp_path):
    url = f"memory://{tmp_path.name} [v2]/run"
    checkpoint = {"every": 1, "keep": 1, "mirror": url}
    line_trainer().fit(blobs(), batch_size=8, duration=2, out=tmp_path, checkpoint=checkpoint, verbose=0)
    assert onward.load_weights(url)["w"].tolist() == onward.load_weights(tmp_path)["w"].tolist()

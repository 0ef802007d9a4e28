"""Each process of a group writes, uploads and reads its own part."""

import json
import shutil
import sys

import numpy as np
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

import onward
from onward.runs.locate import status_at
from tests.cluster.groups import copy_project, free_port, join_by_address, outcome, train
from tests.cluster.soak import soak
from tests.data.test_files import field
from tests.support import ONWARD, blobs, finish, logged, read_checkpoint, saved_steps, start

pytestmark = pytest.mark.slow

# The job notes what its own process uploads, and can make its own part of a save fail.
JOB = """
import os, pathlib
import jax, numpy as np
from fsspec.implementations.local import LocalFileSystem
from onward.checkpoint import snapshots

def put_file(self, source, target, *arguments, original=LocalFileSystem.put_file, **options):
    with open(f"uploads-{jax.process_index()}", "a") as uploads:
        print(target.removesuffix(".partial"), file=uploads)
    return original(self, source, target, *arguments, **options)

def write_own(self, original=snapshots.ShardedSnapshot.write_own):
    original(self) if not pathlib.Path(f"full-{jax.process_index()}").exists() else fail(self)

def fail(snapshot):
    with snapshots.reporting_failure("a shard"):
        raise OSError(28, "No space left on device")

LocalFileSystem.put_file = put_file
snapshots.ShardedSnapshot.write_own = write_own

def model(key):
    body, head = jax.random.normal(key, (2, 4, 20_000)) / 100
    return {"body": body, "head": head, "odd": np.zeros(3, np.float32), "empty": np.zeros(0, np.float32)}

def loss(model, batch):
    outputs = (batch["x"] @ model["body"] * model["head"].sum(0)).sum(1) + model["odd"].sum()
    return (outputs + model["empty"].sum() - batch["y"]) ** 2
"""

CONFIG = """
duration: 4
model: job.py:model
loss: job.py:loss
freeze: body
data: {train: train.npz, batch_size: 8}
optimizer: {name: adam, lr: 0.0001}
sharding: fsdp
checkpoint: {every: 2}
"""


def write_project(folder):
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(JOB)
    (folder / "config.yaml").write_text(CONFIG)
    np.savez(folder / "train.npz", **blobs())
    return folder


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("two"))
    finish(train(folder, "--processes", 2, "checkpoint.mirror=mirror"))
    return folder


@pytest.fixture
def copy(saved_by_two, tmp_path):
    return shutil.copytree(saved_by_two, tmp_path / "copy")


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_each_process_writes_half_and_uploads_that_half_once(saved_by_two):
    [store] = (saved_by_two / "run/frozen").iterdir()
    for folder in (saved_by_two / "run/checkpoints/4", store):
        for process in (0, 1):
            assert 0.45 < bytes_in(folder / f"arrays-a/ocdbt.process_{process}") / bytes_in(folder) < 0.55
    uploads = [(saved_by_two / f"uploads-{process}").read_text().splitlines() for process in (0, 1)]
    assert uploads[1] and all("/ocdbt.process_1/" in name for name in uploads[1])
    assert not any("/ocdbt.process_1/" in name for name in uploads[0])
    arrays = [name for names in uploads for name in names if "/arrays-a/" in name]
    assert len(arrays) == len(set(arrays))
    mirrored = onward.load_weights(saved_by_two / "mirror")
    for name, weight in onward.load_weights(saved_by_two / "run").items():
        assert mirrored[name].tobytes() == weight.tobytes()
    assert not list(saved_by_two.glob("run/**/*.partial"))


def test_orbax_itself_reads_what_the_processes_wrote(saved_by_two):
    import orbax.checkpoint as ocp

    checkpoint = saved_by_two / "run/checkpoints/4"
    names = json.loads((checkpoint / "manifest.json").read_text())["checkpoint"]["arrays"]
    ours = read_checkpoint(checkpoint)
    expected = {str(number): ours[name] for number, name in enumerate(names) if ours[name].size}
    as_numpy = dict.fromkeys(expected, ocp.RestoreArgs(restore_type=np.ndarray))
    theirs = ocp.PyTreeCheckpointer().restore(checkpoint / "arrays-a", restore_args=as_numpy)
    np.testing.assert_equal(theirs, expected)


@pytest.mark.parametrize("layout", [["--devices", 1], ["--devices", 4], ["--processes", 4]])
def test_any_other_layout_restores_the_same_state(layout, copy):
    """With a learning rate of 0, a further step must leave the weights as they were saved."""
    before = onward.load_weights(copy / "run")
    finish(train(copy, *layout, "duration=5", "optimizer.lr=0", "--accept-changes"))
    assert saved_steps(copy / "run") == [2, 4, 5]
    np.testing.assert_equal(onward.load_weights(copy / "run", 5), before)


def test_damage_to_any_process_s_file_is_found_by_all(saved_by_two, copy):
    largest = max(
        copy.glob("run/checkpoints/4/arrays-a/ocdbt.process_1/d/*"), key=lambda file: file.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[::-1])
    err = finish(train(copy, "--processes", 2))[1]
    assert err.count("doesn't match its checksum") == 1 and "Resuming from step 2 instead" in err
    assert outcome(copy / "run")[:2] == outcome(saved_by_two / "run")[:2]


def test_a_part_that_cannot_be_written_ends_the_run_and_leaves_the_older_checkpoints(copy):
    (copy / "full-1").touch()
    err = finish(train(copy, "--processes", 2, "duration=6"), 1)[1]
    assert "No space left on device" in err and "Traceback" not in err
    status = status_at(copy / "run")
    assert (status["state"], status["checkpoints"], status["damaged"]) == ("failed", [2, 4], [])


def test_hosts_without_a_shared_disk_get_the_same_fingerprint_and_notice_a_moved_leader(
    saved_by_two, tmp_path
):
    hosts = [write_project(tmp_path / name) for name in ("first", "second")]
    join_by_address(hosts, "duration=2", f"checkpoint.mirror={tmp_path}/mirror")
    errs = join_by_address(hosts[::-1], code=2)
    assert "the machine of process 1, but not on that of process 0" in errs[0]
    assert not (hosts[1] / "run").exists()
    join_by_address(hosts[::-1], f"checkpoint.mirror={tmp_path}/mirror")
    assert outcome(hosts[1] / "run")[:2] == outcome(saved_by_two / "run")[:2]


def test_four_processes_survive_kills_in_saves_and_go_on_as_two(tmp_path):
    hits = soak(tmp_path, kills=3, seed=0)
    assert "saving" in [phase for _, phase, _ in hits]


STREAMS = """
import jax, numpy as np

def example(number):
    with open(f"reads-{jax.process_index()}", "a") as reads:
        print(number, file=reads)
    return {"x": np.full(1 + number % 3, number / 100, np.float32), "id": number}

def by_function(shard_index, shard_count):
    return map(example, range(shard_index, 10**6, shard_count))

def from_files(files):
    for file in files:
        yield from map(example, range(file, 10**6, 4))

def by_hugging_face():
    import datasets
    return datasets.IterableDataset.from_generator(from_files, gen_kwargs={"files": [0, 1, 2, 3]})

def model():
    return {"w": np.zeros((), np.float32)}

def loss(model, batch):
    return ((batch["x"] * batch["x_mask"]).sum(1) - model["w"]) ** 2
"""


@pytest.mark.parametrize(("stream", "stride"), [("by_function", 2), ("by_hugging_face", 4)])
def test_each_process_reads_its_own_shards_of_a_stream_and_any_layout_resumes_them(stream, stride, tmp_path):
    (tmp_path / "job.py").write_text(STREAMS)
    config = {
        "model": "job.py:model",
        "loss": "job.py:loss",
        "data": {"train": f"job.py:{stream}", "batch_size": 8},
        "optimizer": {"name": "sgd", "lr": 0.01},
        "log": {"examples": True},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config | {"duration": 400}))
    finish(train(tmp_path, "--processes", 2))
    shard_of = {0: 0, 1: 1} if stream == "by_function" else {0: 0, 1: 1, 2: 0, 3: 1}
    for process in (0, 1):
        reads = list(map(int, (tmp_path / f"reads-{process}").read_text().split()))
        # Before these, each has learnt the padding from the start of the stream.
        assert {shard_of[number % stride] for number in reads[-1600:]} == {process}
        assert len(reads) <= 1600 + 2 * 1024
    finish(train(tmp_path, "duration=402"))
    finish(train(tmp_path, "duration=404", "--processes", 4))
    batches = [row["id"] for row in outcome(tmp_path / "run")[3]["train.jsonl"]]
    expected = [
        [stride * (4 * step + row) + shard for shard in (0, 1) for row in range(4)] for step in range(404)
    ]
    assert batches == expected


RECORDS = """
import jax, numpy as np
from onward.data.readers.tfrecords import Records

def find_offsets(self, file, original=Records._find_offsets):
    with open(f"indexed-{jax.process_index()}", "a") as indexed:
        print(file.name, file=indexed)
    return original(self, file)

Records._find_offsets = find_offsets

def stream(shard_index, shard_count):
    import onward
    records = onward.load_data(f"part-{shard_index}.tfrecord")
    print(len(records), file=open(f"length-{shard_index}", "a"), flush=True)
    yield from (records[index] for index in range(len(records)))

def model():
    return {"w": np.zeros((), np.float32)}

def loss(model, batch):
    return ((batch["x"] * batch["x_mask"]).sum(1) - model["w"]) ** 2
"""


def test_processes_divide_the_indexing_of_tfrecord_shards(tmp_path):
    for shard in range(3):
        with (tmp_path / f"part-{shard}.tfrecord").open("wb") as file:
            for row in range(5 + shard):
                values = np.full(1 + row % 3, 0.1 * shard, "<f4").tobytes()
                feature = field(1, b"x") + field(2, field(2, field(1, values)))
                RecordWriter(file).write(field(1, field(1, feature)))
    (tmp_path / "job.py").write_text(RECORDS)
    data = {"train": "part-*.tfrecord", "batch_size": 4, "buckets": 2}
    config = {"model": "job.py:model", "loss": "job.py:loss", "data": data, "optimizer": {"name": "sgd"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config | {"duration": 8}))
    finish(train(tmp_path, "--processes", 2))
    indexed = [(tmp_path / f"indexed-{process}").read_text().split() for process in (0, 1)]
    assert indexed == [["part-0.tfrecord", "part-2.tfrecord"], ["part-1.tfrecord"]]
    finish(start(*ONWARD, "train", "config.yaml", "--out", "alone", cwd=tmp_path))
    assert logged(tmp_path / "run") == [pytest.approx(row, rel=1e-4) for row in logged(tmp_path / "alone")]

    # A file that the user's own code opens is another in each process.
    finish(train(tmp_path, "--processes", 2, "data.train=job.py:stream", "--fresh"))
    assert [set((tmp_path / f"length-{shard}").read_text().split()) for shard in (0, 1)] == [{"5"}, {"6"}]


CACHES = """
import sys
import jax
from onward.cluster.join import GroupSpec, join
from onward.cluster.layout import ProcessLayout
from onward.config.compile_cache import use_cache_only_if_shared
from onward.utils.distributed import world

join(GroupSpec(sys.argv[1], 2, int(sys.argv[2])), ProcessLayout(), 60)
jax.default_backend = lambda: "gpu"
for folder in ("shared", f"own-{sys.argv[2]}"):
    jax.config.update("jax_compilation_cache_dir", folder)
    use_cache_only_if_shared(world())
    print(jax.config.jax_enable_compilation_cache)
"""


def test_gpu_hosts_use_the_compilation_cache_only_if_they_share_it(tmp_path):
    for name in ("shared", "own-0", "own-1"):
        (tmp_path / name).mkdir()
    address = f"127.0.0.1:{free_port()}"
    for process in [start(sys.executable, "-c", CACHES, address, index, cwd=tmp_path) for index in (0, 1)]:
        assert finish(process)[0].split()[-2:] == ["True", "False"]


HANGING = """
def hang(model, batch):
    time.sleep(9999 * jax.process_index())
    return loss(model, batch)
"""


def test_a_first_compilation_that_hangs_counts_as_a_stall(tmp_path):
    folder = copy_project(tmp_path)
    with (folder / "job.py").open("a") as job:
        job.write(HANGING)
    err = finish(train(folder, "--processes", 2, "loss=job.py:hang", "stall_timeout=10 seconds"), 1)[1]
    assert "no progress for 10 seconds. Process 1 is in hang" in err

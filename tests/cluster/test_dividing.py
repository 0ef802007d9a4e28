"""Each process reads only its own files of a table, and the processes exchange what they have read."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import onward
from onward.data.dividing import dividing_among
from onward.utils import distributed
from tests.cluster.groups import join_by_address, train
from tests.support import finish, logged


class ThreadGroup(distributed.ProcessGroup):
    """A group of threads. It notes the size of the largest exchange."""

    def __init__(self, index, board, barrier):
        super().__init__(len(board), index)
        self.board = board
        self.barrier = barrier
        self.largest = 0

    def post(self, row):
        self.board[self.index] = row
        self.barrier.wait()
        rows = np.stack(self.board)
        self.barrier.wait()
        self.largest = max(self.largest, rows.nbytes)
        return rows

    def _broadcast(self, content, size):
        return np.frombuffer(self.gather_bytes(content.tobytes())[0], np.uint8)


def in_threads(count, work):
    board = [None] * count
    barrier = threading.Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, [ThreadGroup(index, board, barrier) for index in range(count)]))


@pytest.mark.parametrize("seed", range(10))
def test_messages_of_any_length_arrive_whole_in_pieces_of_a_limited_size(seed, monkeypatch):
    monkeypatch.setattr(distributed, "_PIECE", 2**15)
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 1024, 4096, 4097, 50_000], size=rng.integers(2, 6))
    messages = [rng.bytes(length) for length in lengths]

    def exchange(group):
        return group.gather_bytes(messages[group.index]), group.largest

    for received, largest in in_threads(len(messages), exchange):
        assert received == messages
        assert largest <= 2**15


def write_shards(folder, suffix, count=5):
    """Each file has a category and a class that no other has."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for shard in range(count):
        rows = 6 + shard
        frame = pd.DataFrame(
            {"size": rng.normal(shard, 1, rows), "town": f"Zürich {shard}", "y": f"k{shard}"}
        )
        file = folder / f"part-{shard}.{suffix}"
        if suffix == "parquet":
            frame.to_parquet(file)
        else:
            frame.to_json(file, orient="records", lines=True, force_ascii=False)
    return folder


def copy_with_only_own_files(shards, folder, index, processes):
    """The files of the other processes keep their sizes, but hold nothing that could be parsed."""
    shutil.copytree(shards, folder)
    for number, file in enumerate(sorted(folder.iterdir())):
        if number % processes != index:
            file.write_bytes(b"?" * file.stat().st_size)
    return folder


def load_together(folders):
    def load(group):
        with dividing_among(group):
            try:
                return onward.load_data(folders[group.index], target="y")
            except onward.UsageError as error:
                return str(error)

    return in_threads(len(folders), load)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("processes", [2, 3, 6])
def test_every_process_gets_the_whole_table_from_its_own_files(suffix, processes, tmp_path):
    shards = write_shards(tmp_path / "shards", suffix)
    whole = onward.load_data(shards, target="y")
    hosts = [tmp_path / str(index) for index in range(processes)]
    for index, host in enumerate(hosts):
        copy_with_only_own_files(shards, host, index, processes)
    for table in load_together(hosts):
        np.testing.assert_equal(table[:], whole[:])
        assert table.checksum() == whole.checksum()


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_damaged_file_is_reported_by_every_process(suffix, tmp_path):
    shards = write_shards(tmp_path / "shards", suffix)
    (shards / f"part-3.{suffix}").write_bytes(b"\x1f\x8b\x08 cut off")
    first, second = load_together([shards, shards])
    assert f"part-3.{suffix}" in first
    assert first == second


@pytest.mark.parametrize("count", [1, 4, 5])
def test_processes_that_see_different_files_are_refused(count, tmp_path):
    folders = [write_shards(tmp_path / "own", "parquet"), write_shards(tmp_path / "other", "parquet", count)]
    (folders[1] / "part-0.parquet").write_bytes(b"shorter")
    difference = "the size of part-0.parquet" if count == 5 else "the number of the dataset's files"
    for message in load_together(folders):
        assert f"In process 1, {difference}" in message
        assert "Give all processes the same files" in message


JOB = """
import numpy as np

def model():
    return {"w": np.zeros(6, np.float32)}

def loss(model, batch):
    return (batch["x"] @ model["w"] - batch["y"]) ** 2
"""


@pytest.mark.slow
def test_hosts_that_have_only_their_own_files_train_like_one_process(tmp_path):
    data = {"train": {"path": "train", "target": "y"}, "eval": {"val": "val"}, "batch_size": 8}
    config = {"model": "job.py:model", "loss": "job.py:loss", "data": data, "optimizer": {"name": "sgd"}}
    hosts = [tmp_path / "first", tmp_path / "second"]
    write_shards(tmp_path / "train", "parquet")
    write_shards(tmp_path / "val", "jsonl", 3)
    for index, host in enumerate(hosts):
        for name in ("train", "val"):
            copy_with_only_own_files(tmp_path / name, host / name, index, len(hosts))
    for folder in (tmp_path, *hosts):
        (folder / "job.py").write_text(JOB)
        (folder / "config.yaml").write_text(json.dumps(config | {"duration": "2 epochs"}))
    join_by_address(hosts)
    finish(train(tmp_path))
    expected = logged(tmp_path / "run")
    assert any("val/loss" in row for row in expected)
    assert logged(hosts[0] / "run") == [pytest.approx(row, rel=1e-4) for row in expected]

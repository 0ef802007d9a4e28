"""Real groups of processes, on the job in `project/`."""

import json
import shutil
import socket
from pathlib import Path

import psutil

from tests.support import ONWARD, fingerprint_of, finish, logged, start, tensorboard_scalars, wait_for

PROJECT = Path(__file__).parent / "project"


def copy_project(folder):
    return shutil.copytree(PROJECT, folder, dirs_exist_ok=True)


def train(folder, *arguments, **options):
    return start(*ONWARD, "train", "config.yaml", "--out", "run", *arguments, cwd=folder, **options)


def join_by_address(hosts, *arguments, code=0):
    group = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", len(hosts)]
    started = [train(host, *group, "--process-id", index, *arguments) for index, host in enumerate(hosts)]
    return [finish(process, code)[1] for process in started]


def slow_down(folder):
    """So that the run is still going when the test acts on it."""
    (folder / "order-1").write_text("0.05")


def members(folder, process=None, count=2):
    """Their processes, once they have saved a checkpoint and called back."""
    files = [folder / f"pid-{index}" for index in range(count)]
    wait_for(lambda: all(file.exists() and file.read_text() for file in files), process)
    # Not `**`, which would walk into a checkpoint while it is being renamed.
    wait_for(lambda: list(folder.glob("run/checkpoints/[0-9]*")), process)
    found = [psutil.Process(int(file.read_text())) for file in files]
    for file in files:
        file.unlink()
    return found


def assert_gone(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_alive, processes)))


def outcome(run):
    examples = {
        file.name: list(map(json.loads, file.read_text().splitlines())) for file in run.glob("examples/*")
    }
    return fingerprint_of(run), logged(run), tensorboard_scalars(run), examples


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]

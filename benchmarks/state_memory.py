"""How much memory it takes to start, save and restore a run: `python -m benchmarks.state_memory`.

The model is 24 dense layers of 2,048 x 2,048 weights, trained with Adam, so the state has 1.2 GB. Each case
runs in a process of its own.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import safetensors.numpy

import onward

LAYERS = 24
WIDTH = 2048
STATE_BYTES = 3 * LAYERS * WIDTH * WIDTH * 4
PROCESSES = 4
BATCH = {"x": np.ones((PROCESSES, WIDTH), np.float32)}


def build(key: jax.Array, layers: int = LAYERS, width: int = WIDTH) -> dict[str, jax.Array]:
    keys = jax.random.split(key, layers)
    return {
        f"w{layer}": jax.random.normal(keys[layer], (width, width)) / width**0.5 for layer in range(layers)
    }


def loss(model: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    x = batch["x"]
    for weight in model.values():
        x = jax.nn.tanh(x @ weight)
    return x**2


def make_trainer(model: Callable[..., Any] = build, **settings: Any) -> onward.Trainer:
    return onward.Trainer(model, loss, onward.optimizer("adam"), **settings)


@contextlib.contextmanager
def peak_on_device() -> Iterator[list[int]]:
    """Looks whenever one of Onward's functions returns, which no timing can upset."""
    peak = [0]

    def look(frame: Any, event: str, result: object) -> None:
        if event == "return" and frame.f_globals.get("__name__", "").startswith("onward."):
            peak[0] = max(peak[0], sum(array.nbytes for array in jax.live_arrays()))

    sys.setprofile(look)
    try:
        yield peak
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def peak_of_process() -> Iterator[list[int]]:
    process = psutil.Process()
    peak = [0]
    is_over = threading.Event()

    def look() -> None:
        while not is_over.is_set():
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.001)

    threading.Thread(target=look, daemon=True).start()
    yield peak
    is_over.set()


def warm_up(folder: Path, **settings: Any) -> int:
    """Imports and starts everything with a tiny model, and returns the process's memory after that."""
    tiny = make_trainer(lambda key: build(key, LAYERS, PROCESSES), **settings)
    tiny.save(folder / "tiny")
    tiny.restore(folder / "tiny")
    return int(psutil.Process().memory_info().rss)


def measure_start(case: str, folder: Path) -> dict[str, float]:
    """Measures up to the first update. A `fit` of a finished run restores it, and makes none."""
    baseline = warm_up(folder)
    with peak_on_device() as device, peak_of_process() as process:
        trainer = make_trainer()
        if case == "warm start":
            trainer.warm_start(folder / "weights.safetensors", verbose=0)
        if case == "resume":
            trainer.fit(BATCH, batch_size=PROCESSES, duration=1, out=folder / "run", verbose=0)
    return {"device": device[0] / STATE_BYTES, "process": (process[0] - baseline) / STATE_BYTES}


def measure_member(address: str, index: int, folder: Path) -> dict[str, float]:
    from onward.cluster.join import GroupSpec, join
    from onward.cluster.layout import ProcessLayout

    join(GroupSpec(address, PROCESSES, index), ProcessLayout(), stall_seconds=600)
    baseline = warm_up(folder, sharding="fsdp")
    trainer = make_trainer(sharding="fsdp")
    shares = {}
    for name, action in {"save": trainer.save, "restore": trainer.restore}.items():
        with peak_of_process() as process:
            action(folder / "sharded")
        shares[name] = (process[0] - baseline) / STATE_BYTES
    return shares


def start(*arguments: object) -> subprocess.Popen[str]:
    # Otherwise the C library would keep freed blocks, which would count as being in use.
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "MALLOC_MMAP_THRESHOLD_": str(2**20)}
    command = [sys.executable, "-m", "benchmarks.state_memory", *map(str, arguments)]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def result_of(process: subprocess.Popen[str]) -> dict[str, float]:
    output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(process.returncode)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_trainer().fit(BATCH, batch_size=PROCESSES, duration=1, out=folder / "run", verbose=0)
        safetensors.numpy.save_file(onward.load_weights(folder / "run"), folder / "weights.safetensors")
        print("| Start | Peak on the device | Peak of the process |\n| --- | --- | --- |")
        for case in ("fresh start", "warm start", "resume"):
            peaks = result_of(start("start", case, folder))
            print(f"| {case.capitalize()} | {peaks['device']:.2f} | {peaks['process']:.2f} |")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        members = [start("member", address, index, folder) for index in range(PROCESSES)]
        shares = [result_of(member) for member in members]
        print(f"\n| With FSDP on {PROCESSES} processes | The most that one process holds |\n| --- | --- |")
        for name in ("save", "restore"):
            print(f"| {name.capitalize()} | {max(each[name] for each in shares):.0%} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start", case, folder]:
            print(json.dumps(measure_start(case, Path(folder))))
        case ["member", address, index, folder]:
            print(json.dumps(measure_member(address, int(index), Path(folder))))
        case _:
            main()

"""How the input side scales: the time and memory that it takes to reach the first update.

Each case runs in a process of its own. Memory is the rise in the peak over the same run on 64 examples.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CASES = {
    "indexed": [10**9],
    "memory map": [10**8, 10**9],
    "ragged": [10**5, 10**6],
    "CSV": [10**5, 10**6],
    "Parquet": [10**5, 10**6],
}


class Computed:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": np.full(8, index % 7, np.float32)}


def write(kind, size, folder):
    rng = np.random.default_rng(0)
    if kind == "memory map":
        np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (size, 8))  # Holes take no disk.
    elif kind == "ragged":
        np.save(folder / "x.lengths.npy", lengths := rng.integers(1, 200, size))
        np.lib.format.open_memmap(folder / "x.values.npy", "w+", np.float32, (int(lengths.sum()),))
    elif kind == "CSV":
        np.savetxt(
            folder / "x.csv",
            rng.normal(size=(size, 8)),
            "%.3f",
            ",",
            header=",".join("abcdefgh"),
            comments="",
        )
    elif kind == "Parquet":
        import pyarrow.parquet  # At the top, it would be imported before the clock starts.

        for part in range(max(1, size // 1000)):  # Many files show whether reading them is linear.
            columns = {name: rng.normal(size=min(size, 1000)) for name in "abcdefgh"}
            pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"part-{part:04}.parquet")


def measure(kind, size, folder):
    import onward

    trainer = onward.Trainer(
        {"w": 1.0}, lambda model, batch: model["w"] * batch["x"], onward.optimizer("sgd")
    )
    began = time.perf_counter()
    trainer.fit(Computed(int(size)) if kind == "indexed" else folder, batch_size=64, duration=1, verbose=0)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_new_process(kind, size):
    with tempfile.TemporaryDirectory() as folder:
        write(kind, size, Path(folder))
        return json.loads(subprocess.check_output([sys.executable, __file__, kind, str(size), folder]))


def main():
    print("| Dataset | Examples | Seconds | Extra memory (MiB) |\n| --- | --- | --- | --- |")
    for kind, sizes in CASES.items():
        _, baseline = in_a_new_process(kind, 64)
        for size in sizes:
            seconds, memory = in_a_new_process(kind, size)
            print(f"| {kind} | {size:,} | {seconds:.1f} | {memory - baseline:.0f} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()

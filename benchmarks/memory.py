"""Peak memory of an update on a 16-block model: whole, in microbatches, and recomputed.

Each variant runs in a process of its own. Its activations are how far the resident memory rises while the
compiled update runs, beside what the compiler says that it needs.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

VARIANTS = {
    "whole": {},
    "microbatches: 8": {"microbatches": 8},
    "recompute: blocks/*": {"recompute": "blocks/*"},
}
MIB = 2**20


def build(kind):
    import numpy as np
    from flax import nnx

    width, shape = (128, (4096,)) if kind == "dense" else (16, (32, 32, 32))

    def layer(inputs, units, rngs):
        return (
            nnx.Linear(inputs, units, rngs=rngs)
            if kind == "dense"
            else nnx.Conv(inputs, units, (3, 3), rngs=rngs)
        )

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
            self.up, self.down = layer(width, 4 * width, rngs), layer(4 * width, width, rngs)

        def __call__(self, x):
            return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([Block(rngs) for _ in range(16)])

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    return Net, {"x": np.random.default_rng(0).normal(size=(*shape, width)).astype(np.float32)}


def resident(field):
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


def measure(kind, variant):
    import onward

    model, batch = build(kind)
    sgd = onward.optimizer("sgd", 1e-4)
    trainer = onward.Trainer(model, lambda model, batch: model(batch["x"]) ** 2, sgd, **VARIANTS[variant])
    core = trainer._core
    compiled = core.compiled.update.lower(*core.inputs(batch)).compile()
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which compiling has raised.
    loss = float(trainer.step(batch)["loss"])
    return {
        "resident": (resident("VmHWM") - before) / MIB,
        "compiler": compiled.memory_analysis().temp_size_in_bytes / MIB,
        "loss": loss,
    }


def in_a_new_process(kind, variant):
    # With this threshold, glibc hands large buffers back at once, and can't hide a rise in freed memory.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__, "--one", kind, variant]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        print(json.dumps(measure(*one)))
        return
    print("| blocks | variant | resident MiB | compiler's MiB | times less | loss |")
    print("| --- | --- | --- | --- | --- | --- |")
    for kind in ("dense", "conv"):
        results = {variant: in_a_new_process(kind, variant) for variant in VARIANTS}
        for variant, each in results.items():
            fall = results["whole"]["resident"] / each["resident"]
            cells = [f"{each['resident']:.0f}", f"{each['compiler']:.0f}", f"{fall:.1f}"]
            print("|", " | ".join([kind, variant, *cells, f"{each['loss']:.5g}"]), "|", flush=True)


if __name__ == "__main__":
    main()

"""Trains the GPT with a bare PyTorch loop: `with_torch SIZE PRECISION DEVICE`."""

import sys

import torch
from torch.nn import functional

from benchmarks.gpu_check import job

Tensors = dict[str, torch.Tensor]


def gpt_loss(size: job.Size, weights: Tensors, batch: Tensors) -> torch.Tensor:
    def normalize(x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [size.width])

    x = functional.embedding(batch["x"], weights["tokens"]) + weights["positions"]
    for layer in range(size.layers):
        qkv = (normalize(x) @ weights[f"qkv{layer}"]).unflatten(-1, (3, size.heads, -1))
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ weights[f"mix{layer}"]
        hidden = functional.gelu(normalize(x) @ weights[f"up{layer}"], approximate="tanh")
        x = x + hidden @ weights[f"down{layer}"]
    logits = normalize(x) @ weights["tokens"].T
    return functional.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())


def main() -> None:
    size_name, precision, device = sys.argv[1:]
    size = job.SIZES[size_name]
    torch.set_float32_matmul_precision("high")  # JAX uses TF32 by default too.
    initial = job.initial_weights(size)
    weights = {
        name: torch.tensor(array, device=device, requires_grad=True) for name, array in initial.items()
    }
    optimizer = torch.optim.Adam(weights.values(), job.LEARNING_RATE, fused=True)
    stopwatch = job.Stopwatch(size)
    for step, arrays in enumerate(job.batches(size), start=1):
        batch = {
            name: torch.from_numpy(rows).long().to(device, non_blocking=True) for name, rows in arrays.items()
        }
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = gpt_loss(size, weights, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if stopwatch.is_timed(step):
            torch.get_device_module(device).synchronize()
            stopwatch.mark(step)
    stopwatch.report(loss.item(), torch.cuda.max_memory_allocated() if device == "cuda" else None)


if __name__ == "__main__":
    main()

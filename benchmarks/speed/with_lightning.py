"""The models in PyTorch, trained by Lightning from ready batches, with its logs and checkpoints off."""

from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed import jobs, stopwatch


class Images(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.reshape(-1, 1, 28, 28) / 255)


def mlp() -> nn.Module:
    return Images(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(jobs.DROPOUT), nn.Linear(256, 10))


def conv() -> nn.Module:
    stack: list[nn.Module] = []
    for inputs, width in [(1, 32), (32, 64), (64, 64)]:
        stack += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        stack += [nn.MaxPool2d(2)] if inputs < 64 else []
    return Images(*stack, nn.Flatten(), nn.Linear(7 * 7 * 64, 10)).to(memory_format=torch.channels_last)


class BiLSTM(nn.Module):
    """Reverses each trajectory by hand, since packed sequences miss the CPU's fast kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.ahead, self.back = (nn.LSTM(3, 128, batch_first=True) for _ in range(2))
        self.head = nn.Linear(256, 10)

    def forward(self, ink: Tensor, mask: Tensor) -> Tensor:
        lengths = mask.sum(1, keepdim=True)
        places = (lengths - 1 - torch.arange(ink.shape[1])) % ink.shape[1]
        both = self.ahead(ink)[0], self.back(ink.take_along_dim(places[..., None], 1))[0]
        return self.head(torch.cat([(x * mask[..., None]).sum(1) for x in both], -1) / lengths)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 128), nn.Embedding(64, 128)
        self.norms = nn.ModuleList(nn.LayerNorm(128, 1e-6, bias=False) for _ in range(9))
        sizes = [(128, 384), (128, 128), (128, 512), (512, 128)]
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes) for _ in range(4)
        )

    def forward(self, text: Tensor) -> Tensor:
        x, norms = self.tokens(text.long()) + self.positions.weight, iter(self.norms)
        for qkv, mix, up, down in self.blocks:
            heads = qkv(next(norms)(x)).view(-1, 64, 3, 4, 32).permute(2, 0, 3, 1, 4)
            x = x + mix(
                functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            )
            x = x + down(functional.gelu(up(next(norms)(x)), approximate="tanh"))
        return next(norms)(x) @ self.tokens.weight.T


class Task(lightning.LightningModule):
    def __init__(self, job: jobs.Job) -> None:
        super().__init__()
        self.job, self.net = job, {"mlp": mlp, "conv": conv, "lstm": BiLSTM, "gpt": GPT}[job.model]()
        for name, weight in self.net.named_parameters():  # As Flax starts them, so that the losses compare.
            if "weight_hh" in name:
                for gate in weight.detach().chunk(4):
                    nn.init.orthogonal_(gate)
            elif weight.ndim > 1:
                nn.init.normal_(weight, std=0.02 if job.model == "gpt" else weight[0].numel() ** -0.5)
            elif "bias" in name:
                nn.init.zeros_(weight).requires_grad_("bias_hh" not in name)  # Flax's LSTM has one bias.

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.net(*(batch[name] for name in ("x", "x_mask") if name in batch))
        return functional.cross_entropy(logits.flatten(0, -2), batch["y"].flatten().long())

    def on_train_batch_end(self, *_: Any) -> None:
        if stopwatch.is_timed(self.job, self.global_step):
            stopwatch.mark(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), jobs.RATE, fused=True)


def tensors(batch: jobs.Batch) -> dict[str, Tensor]:
    return {name: torch.from_numpy(field) for name, field in batch.items()}


def main() -> None:
    job, folder, _ = stopwatch.arguments()
    torch.manual_seed(0)
    task, off = Task(job), ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(max_steps=job.steps, accelerator="cpu", **dict.fromkeys(off, False))
    trainer.fit(task, map(tensors, jobs.batches(job, jobs.load(job, folder, "train"))))
    with torch.no_grad():
        stopwatch.finish(task.eval().training_step(tensors(jobs.load(job, folder, "check"))))


if __name__ == "__main__":
    main()

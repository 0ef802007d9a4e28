"""The PyTorch peers: a `bare` loop, the same loop `compiled`, and `lightning` without logs or checkpoints."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed import jobs, torch_models, turns

Batch = dict[str, Tensor]


def build(job: jobs.Job) -> nn.Module:
    model = torch_models.build(job.model)
    if job.model == "lora":
        import peft

        settings = peft.LoraConfig(r=jobs.LORA_RANK, lora_alpha=jobs.LORA_RANK, target_modules="all-linear")
        model.model = peft.get_peft_model(model.model, settings)
    return model.to(memory_format=torch.channels_last)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    logits = model(*(batch[name] for name in ("x", "x_mask") if name in batch))
    return functional.cross_entropy(logits.flatten(0, -2), batch["y"].flatten().long())


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(
        [each for each in model.parameters() if each.requires_grad], jobs.RATE, fused=True
    )


def tensors(batch: jobs.Batch) -> Batch:
    return {name: torch.from_numpy(field) for name, field in batch.items()}


def train_bare(job: jobs.Job, model: nn.Module, batches: Iterator[Batch], is_compiled: bool) -> None:
    optimizer = make_optimizer(model)
    compute_loss = torch.compile(loss, dynamic=False) if is_compiled else loss

    def train(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            compute_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    turns.take_turns(job, train)


def train_with_lightning(job: jobs.Job, model: nn.Module, batches: Iterator[Batch]) -> None:
    import lightning

    timer = turns.Turns()

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Batch) -> Tensor:
            return loss(self.model, batch)

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step == 1:
                turns.report(step=1)
            if self.global_step % job.turn == 0:
                self.trainer.should_stop = not timer.end_turn()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return make_optimizer(self)

    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(max_epochs=1, accelerator="cpu", **off).fit(Task(), batches)


def main() -> None:
    job, folder, style = turns.arguments()
    model = build(job)
    batches = map(tensors, jobs.batches(job, jobs.load(job, folder, "train")))
    if style == "lightning":
        train_with_lightning(job, model, batches)
    else:
        train_bare(job, model, batches, is_compiled=style == "compiled")
    with torch.no_grad():
        turns.report(loss=loss(model.eval(), tensors(jobs.load(job, folder, "check"))).item())


if __name__ == "__main__":
    main()

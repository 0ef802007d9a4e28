"""The models in PyTorch. Onward and the PyTorch loops train the very same modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed import jobs


class Images(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.reshape(-1, 1, 28, 28) / 255)


def mlp() -> nn.Module:
    return Images(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(jobs.DROPOUT), nn.Linear(256, 10))


def conv() -> nn.Module:
    stack: list[nn.Module] = []
    for inputs, width in [(1, 32), (32, 64), (64, 64)]:
        stack += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        if inputs < 64:
            stack.append(nn.MaxPool2d(2))
    return Images(*stack, nn.Flatten(), nn.Linear(7 * 7 * 64, 10))


class BiLSTM(nn.Module):
    """Reverses each trajectory by hand, since packed sequences miss the CPU's fast kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.ahead = nn.LSTM(3, 128, batch_first=True)
        self.back = nn.LSTM(3, 128, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, ink: Tensor, mask: Tensor) -> Tensor:
        lengths = mask.sum(1, keepdim=True)
        places = (lengths - 1 - torch.arange(ink.shape[1])) % ink.shape[1]
        ahead, _ = self.ahead(ink)
        back, _ = self.back(ink.take_along_dim(places[..., None], 1))
        sums = [(outputs * mask[..., None]).sum(1) for outputs in (ahead, back)]
        return self.head(torch.cat(sums, -1) / lengths)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(128, 1e-6, bias=False)
        self.qkv = nn.Linear(128, 384, bias=False)
        self.mix = nn.Linear(128, 128, bias=False)
        self.norm = nn.LayerNorm(128, 1e-6, bias=False)
        self.up = nn.Linear(128, 512, bias=False)
        self.down = nn.Linear(512, 128, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).view(-1, 64, 3, 4, 32).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, 128)
        self.positions = nn.Embedding(64, 128)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.norm = nn.LayerNorm(128, 1e-6, bias=False)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        x = self.blocks(self.tokens(text.long()) + self.positions.weight)
        return self.norm(x) @ self.tokens.weight.T


class Logits(nn.Module):
    """Gives a model of Transformers the same call as the others."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs).logits


class ResNet18(Logits):
    """It sees the images enlarged to 112 x 112 pixels, with three channels."""

    def __init__(self) -> None:
        import transformers

        sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        super().__init__(
            transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10, **sizes))
        )

    def forward(self, images: Tensor) -> Any:
        enlarged = images.reshape(-1, 1, 28, 1, 28, 1).expand(-1, 3, 28, 4, 28, 4)
        return super().forward(enlarged.reshape(-1, 3, 112, 112) / 255)


def distilbert() -> nn.Module:
    import transformers

    return Logits(transformers.AutoModelForSequenceClassification.from_pretrained(jobs.TEXT_ENCODER))


def language_model() -> nn.Module:
    """Each side adds LoRA in its own way."""
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    return Logits(load(jobs.LANGUAGE_MODEL, dtype=torch.float32, use_cache=False))


def build(name: str) -> nn.Module:
    builders = {"mlp": mlp, "conv": conv, "lstm": BiLSTM, "gpt": GPT}
    builders |= {"resnet": ResNet18, "distilbert": distilbert, "lora": language_model}
    # Onward calls a builder twice if that leaves the global generator changed.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return builders[name]().train()

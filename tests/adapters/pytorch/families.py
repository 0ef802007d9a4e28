"""Tiny models of well-known families, built from their configs, and inputs of any shape for them."""

import numpy as np
import torch
import transformers as hf
from torch import nn

VOCABULARY = 50


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, input_ids, attention_mask):
        states, _ = self.lstm(self.embed(input_ids))
        return self.head(states) * attention_mask[..., None]


def conv_net():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


def llama(**options):
    options = DECODER | {"vocab_size": VOCABULARY, "tie_word_embeddings": True} | options
    return hf.LlamaForCausalLM(hf.LlamaConfig(**options))


def gpt2(**options):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "bos_token_id": 1, "eos_token_id": 2}
    options = {"vocab_size": VOCABULARY} | options
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **no_dropout, **options, initializer_range=0.3))


ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.3,
}


def bert(**options):
    return hf.BertForSequenceClassification(hf.BertConfig(**ENCODER, **{"vocab_size": VOCABULARY} | options))


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, vocab_size=VOCABULARY, dropout_rate=0.0))


def bart():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 32}
    sizes |= {
        f"{side}_{name}": 4 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")
    }
    return hf.BartForConditionalGeneration(hf.BartConfig(**sizes, vocab_size=VOCABULARY, dropout=0.0))


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    return hf.ResNetForImageClassification(config)


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=16, patch_size=4))


def vectors(rng, rows, length):
    return [rng.normal(size=(rows, 4)).astype(np.float32)], {}


def images(rng, rows, length):
    return [rng.normal(size=(rows, 3, 2 * length, 2 * length + 1)).astype(np.float32)], {}


def square_images(rng, rows, length):
    return [rng.normal(size=(rows, 3, 16, 16)).astype(np.float32)], {}


def tokens(rng, rows, length):
    mask = np.arange(length) < rng.integers(2, length + 1, (rows, 1))
    return [], {"input_ids": rng.integers(VOCABULARY, size=(rows, length)) * mask, "attention_mask": mask}


def token_pairs(rng, rows, length):
    targets = rng.integers(VOCABULARY, size=(rows, length - 2))
    return [], tokens(rng, rows, length)[1] | {"decoder_input_ids": targets}


FAMILIES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)), vectors),
    "conv_net": (conv_net, images),
    "lstm": (Tagger, tokens),
    "resnet": (resnet, images),
    "bert": (bert, tokens),
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "t5": (t5, token_pairs),
    "bart": (bart, token_pairs),
    "vit": (vit, square_images),
}


def build(family, **options):
    torch.manual_seed(0)
    return FAMILIES[family][0](**options)

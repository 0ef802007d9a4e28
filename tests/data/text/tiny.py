"""Tiny tokenizers with the chat templates of well-known families, and a model to train on their tokens."""

import json

import jax.numpy as jnp
import numpy as np
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import onward

VOCABULARY = 400
CORPUS = ["What is the capital of France? The capital is Paris. Hello there, user and assistant.\n\n"] * 3

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "<|im_start|>system\nBe kind.<|im_end|>\n"
    "{% endif %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA_2 = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% set text = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' + m.content "
    "if loop.first and system else m.content %}"
    "{% if m.role == 'user' %}{{ bos_token + '[INST] ' + text.strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + text.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)
# It moves the system prompt to the latest question.
MISTRAL = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}{{ bos_token }}"
    "{% for m in (messages[1:] if system else messages) %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + (system + '\n\n' if system and loop.revindex <= 2 else '') + m.content + '[/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
LLAMA_3 = (
    "{{ bos_token + 'Today is ' + strftime_now('%d %b %Y') }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% set role = 'model' if m.role == 'assistant' else 'user' %}"
    "{{ '<start_of_turn>' + role + '\n' + m.content | trim + '<end_of_turn>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
# It drops the reasoning of earlier answers, and gives the last one some even if it has none.
QWEN_3 = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{{ '<think>\n' + (parts[0].replace('<think>', '') if parts[1:] else '') + '\n</think>\n\n' }}{% endif %}"
    "{{ parts[-1] }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "[CLS]", "[SEP]"]


def save_tokenizer(folder, template=CHATML, pieces="bytes", kind="decoder"):
    """With the pieces `words`, spaces are handled as SentencePiece does."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if pieces == "bytes":
        breaks = pre_tokenizers.Split(Regex(r"\n+"), "isolated")  # Llama 3 keeps them together too.
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [breaks, pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=VOCABULARY, **options))
    special = [(token, backend.token_to_id(token)) for token in ("<s>", "[CLS]", "[SEP]")]
    if kind == "decoder":
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B", special)
        names = {"bos_token": "<s>", "eos_token": "</s>"}
    else:
        backend.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", special
        )
        names = {"cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **names
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def sums(count):
    """Chats of different lengths."""
    return [{"messages": chat(f"What is {n} + 1?" + " Hello" * (n % 7), str(n + 1))} for n in range(count)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokens_of(example):
    return [*example["x"].tolist(), int(example["y"][-1])]


def counted_texts(tokenizer, example):
    """The text of each run of counted targets."""
    edges = np.flatnonzero(np.diff(example["mask"], prepend=False, append=False))
    return [tokenizer.decode(example["y"][start:end]) for start, end in edges.reshape(-1, 2)]


def bigrams(model, batch):
    return model["table"][batch["x"]] @ model["head"]


def bag_of_words(model, batch):
    return jnp.sum(bigrams(model, batch) * batch["x_mask"][..., None], axis=1)


def make_trainer(loss=None, outputs=VOCABULARY):
    rng = np.random.default_rng(0)
    model = {"table": rng.normal(size=(VOCABULARY, 4)), "head": rng.normal(size=(4, outputs))}
    return onward.Trainer(
        model, loss or onward.losses.Sequence(forward=bigrams), onward.optimizer("adam", 0.05)
    )

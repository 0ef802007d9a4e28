"""The recipe of config.yaml, with PEFT and the trainer of Hugging Face Transformers."""

import argparse
import runpy
import tempfile
from pathlib import Path
from typing import Any

import peft
import transformers

read_chats = runpy.run_path(str(Path(__file__).parent / "../text_classification/data.py"))["read_chats"]
IGNORED = -100  # Transformers leaves this label out of the loss.


def prompt_of(chat: dict[str, Any], tokenizer: Any) -> list[int]:
    return tokenizer.apply_chat_template(chat["messages"][:-1], add_generation_prompt=True)["input_ids"]


def example_of(chat: dict[str, Any], tokenizer: Any) -> dict[str, list[int]]:
    prompt = prompt_of(chat, tokenizer)
    answer = tokenizer.encode(chat["messages"][-1]["content"], add_special_tokens=False)
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def exact_match(model: Any, tokenizer: Any, chats: list[dict[str, Any]]) -> float:
    matches = 0
    for start in range(0, len(chats), 16):
        batch = chats[start : start + 16]
        prompts = {"input_ids": [prompt_of(chat, tokenizer) for chat in batch]}
        inputs = tokenizer.pad(prompts, padding_side="left", return_tensors="pt").to(model.device)
        outputs = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        answers = tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for answer, chat in zip(answers, batch, strict=True):
            matches += answer.strip() == chat["messages"][-1]["content"]
    return matches / len(chats)


def train(name: str, data_dir: Path | None, folder: str) -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        warmup_steps=6,
        save_strategy="no",
        report_to="none",
    )
    examples = [example_of(chat, tokenizer) for chat in read_chats("train", 512, data_dir)]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, arguments, collate, examples).train()
    print(f"test/exact_match {exact_match(model.eval(), tokenizer, read_chats('test', None, data_dir)):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data-dir", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(options.model, options.data_dir, scratch)

"""The recipe of config.yaml, with the trainer of Hugging Face Transformers."""

import argparse
import tempfile
from pathlib import Path

import transformers
from data import KINDS, read_rows


def accuracy(outcome: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (outcome.predictions.argmax(-1) == outcome.label_ids).mean()}


def train(name: str, data_dir: Path | None, folder: str) -> None:
    transformers.set_seed(0)
    kinds = sorted(KINDS.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(kinds))

    def examples(part: str, count: int | None = None) -> list[dict[str, object]]:
        rows = read_rows(part, count, data_dir)
        return [{**tokenizer(row["text"]), "label": kinds.index(row["kind"])} for row in rows]

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=1e-4,
        weight_decay=0.01,
        warmup_steps=6,
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples("train", 2048),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    print(f"test/accuracy {trainer.evaluate(examples('test'))['eval_accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data-dir", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(options.model, options.data_dir, scratch)

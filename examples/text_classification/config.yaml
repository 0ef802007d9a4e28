duration: 1 epoch
model: {source: hf://distilbert/distilbert-base-uncased, task: text-classification}
loss: onward.losses:Classification
data:
  train: {use: data.py:questions, part: train, count: 2048, tokenizer: hf://distilbert/distilbert-base-uncased}
  eval:
    test: {use: data.py:questions, part: test, tokenizer: hf://distilbert/distilbert-base-uncased}
  batch_size: 32
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, clip: 1.0, schedule: {name: linear, warmup: 6 steps}}

duration: 2000 steps
model: {use: model.py:GPT, layers: 4, heads: 4, width: 128, context: 64}
loss: onward.losses:Sequence
data:
  train: {use: data.py:shakespeare, part: train, context: 64}
  eval:
    val: {use: data.py:shakespeare, part: val, context: 64}
  batch_size: 12
optimizer:
  name: adamw
  lr: 3e-3
  b2: 0.99
  weight_decay: 0.1
  clip: 1.0
  schedule: {name: cosine, warmup: 100 steps, final: 1e-4}
eval: {every: 250 steps, batch_size: 64}
checkpoint: {every: 100 steps}
callbacks:
  - {use: sampling.py:sample, prompt: "ROMEO:\n", every: 500 steps}

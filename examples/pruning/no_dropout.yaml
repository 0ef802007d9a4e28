duration: 20 epochs
model: {use: model.py:MLP, width: 256}
loss: onward.losses:Classification
data:
  train: {use: data.py:fashion_mnist, part: train}
  split: {val: 0.1, seed: 0}
  eval:
    test: {use: data.py:fashion_mnist, part: t10k}
  batch_size: 200
optimizer:
  name: adamw
  lr: 2e-3
  weight_decay: 0.05
  schedule: {name: cosine, warmup: 1 epoch}
eval:
  batch_size: 1000
  sets: {test: {every: 20 epochs}}

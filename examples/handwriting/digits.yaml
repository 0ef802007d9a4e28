duration: 20 epochs
model: {use: model.py:DigitReader, width: 64, layers: 2}
loss: {use: onward.losses:Classification, label_smoothing: 0.1}
data:
  train: {use: data.py:digits, part: train}
  eval:
    val: {use: data.py:digits, part: val}
  batch_size: 32
  buckets: 3
  preprocess: ink.py:normalise
  transform: ink.py:another_hand
optimizer:
  name: adam
  lr: 5e-3
  schedule: {name: exponential, factor: 0.86, every: 1 epoch}
  clip: {tensor_norm: 1.0}
eval: {every: 5 epochs, batch_size: 100}

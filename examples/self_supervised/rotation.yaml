duration: 4 epochs
model: model.py:RotationNet
loss: model.py:rotation_loss
l2: 5e-4
data:
  train: {use: data.py:fashion_mnist, part: train}
  eval:
    val: {use: data.py:fashion_mnist, part: val}
  batch_size: 64
  transform: data.py:jitter
optimizer:
  name: momentum
  lr: 0.2
  schedule: {name: step, reference_batch_size: 256, warmup: 0.25 epochs, at: [2.5 epochs, 3.5 epochs]}
eval: {batch_size: 250}

duration: 40 epochs
model: {use: model.py:ConvNet, width: 32}
loss: model.py:loss
data:
  train: {use: data.py:digits, split: train}
  eval:
    val: {use: data.py:digits, split: val}
    test: {use: data.py:digits, split: test}
  batch_size: 64
optimizer:
  name: adamw
  lr: {use: optax:cosine_decay_schedule, init_value: 3e-3, decay_steps: 760}  # 40 epochs of 19 steps
  weight_decay: 0.05
eval:
  every: 5 epochs
  sets: {test: {every: 40 epochs}}

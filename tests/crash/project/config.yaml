# Every feature that carries state or draws random numbers is on, and no two periods line up.
duration: 20 epochs
model: {use: job.py:Net, width: 32}
loss: job.py:loss
data:
  train: {use: job.py:Noisy, size: 190, spoilt: 17}
  eval:
    val: {use: job.py:Noisy, size: 45}
  transform: job.py:flip
  batch_size: 8
optimizer:
  name: adamw
  lr: 0.01
  schedule: {name: cosine, warmup: 1 epoch}
  weight_decay: 0.01
microbatches: 2
ema: 0.9
freeze: [hidden/bias, norm]
unfreeze: {norm: 61 steps}
precision: float16
targeted_dropout: {gamma_ramp: 3 epochs, exclude: head}
nonfinite: skip
log: {every: 7 steps, examples: true}
callbacks: [{use: job.py:probe, every: 17 steps}]
checkpoint: {every: 19 steps, keep: 2, keep_every: 10 epochs, best: val/loss}
early_stopping: {metric: val/accuracy, patience: 12}
plateau: {metric: val/loss, factor: 0.7, patience: 1, cooldown: 1, min_gain: 0.4}

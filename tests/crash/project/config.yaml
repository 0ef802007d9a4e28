# Every feature that carries state or draws random numbers is on, and no two periods line up.
duration: 20 epochs
model: {use: job.py:Net, width: 32}
loss: job.py:loss
data:
  train: {use: job.py:Noisy, size: 190, spoilt: 17}
  eval:
    val: {use: job.py:Noisy, size: 45}
  batch_size: 8
optimizer:
  name: adamw
  lr: {use: "optax:cosine_decay_schedule", init_value: 0.01, decay_steps: 500}
  weight_decay: 0.01
microbatches: 2
ema: 0.9
nonfinite: skip
log: {every: 7 steps}
callbacks: [{use: job.py:probe, every: 17 steps}]
checkpoint: {every: 19 steps, keep: 2, keep_every: 10 epochs, best: val/loss}
early_stopping: {metric: val/accuracy, patience: 12}

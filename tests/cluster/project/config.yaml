duration: 60 steps
model: job.py:Net
loss: job.py:loss
data:
  train: {use: job.py:Strokes, size: 100}
  eval:
    val: {use: job.py:Strokes, size: 11}
  transform: job.py:jitter
  batch_size: 8
  buckets: 2
optimizer: {name: momentum, lr: 0.05}
sharding: fsdp
log: {every: 7 steps, examples: true}
eval: {every: 25 steps}
callbacks: [{use: job.py:note, every: 10 steps}]
checkpoint: {every: 9 steps, keep: 2, best: val/loss}

extends: probes.yaml
duration: 30 epochs
l2: 0.02
data:
  train: {share: 0.01}
  batch_size: 108
eval: {every: 30 epochs}

# What cannot be combined with config.yaml: phases, a mix of datasets in folds, and augmented images.
duration: 24 epochs
model: phases.py:Tagger
phases:
  classifier:
    loss:
      use: onward.losses:Classification
      class_weight: balanced
      metrics: [auc, "sklearn.metrics:matthews_corrcoef"]
    optimizer: {name: adam, lr: 0.02, schedule: one_cycle}
    train_only: [encoder, head]
  decoder: {loss: phases.py:reconstruction_loss, train_only: decoder, repeat: 2}
optimizer: {name: adam, lr: 0.01, schedule: {name: cosine_with_restarts, every: 5 epochs}}
data:
  train:
    mix:
      common: {use: phases.py:images, size: 150, seed: 0}
      rare: {use: phases.py:images, size: 40, seed: 1}
    weights: {common: 0.6, rare: 0.4}
  split: {folds: 4, fold: 1, stratify: true}
  transform:
    - {use: keras.layers:RandomFlip, mode: horizontal}
    - {use: keras.layers:MixUp, alpha: 0.4}
  preprocess: phases.py:slowly
  batch_size: 8
microbatches: auto
log: {every: 7 steps}
checkpoint: {every: 19 steps, keep: 2, best: val/classifier/auc}
plateau: {metric: val/classifier/auc, factor: 0.8, patience: 2, min_gain: 0.02}

# The classifier whose features measure the quality of the GAN's samples.
duration: 3 epochs
model: {use: model.py:Judge, width: 32}
loss: onward.losses:Classification
optimizer: {name: adam, lr: 3e-3, schedule: cosine}
data:
  train: {use: ../pruning/data.py:fashion_mnist, part: train}
  eval:
    test: {use: ../pruning/data.py:fashion_mnist, part: t10k}
  batch_size: 128
eval: {batch_size: 250}

duration: 6 epochs
model: {use: model.py:GAN, width: 32}
phases:
  critic: {loss: model.py:critic_loss, train_only: critic}
  generator: {loss: model.py:generator_loss, train_only: generator}
optimizer: {name: adam, lr: 2e-3, b1: 0.5, schedule: linear}  # Each phase gets its own Adam.
predict: model.py:draw
data:
  train: {use: ../pruning/data.py:fashion_mnist, part: train}
  eval:
    test: {use: ../pruning/data.py:fashion_mnist, part: t10k}
  batch_size: 64
eval: {batch_size: 250, max_batches: 4}
checkpoint: {keep_every: 1 epoch}

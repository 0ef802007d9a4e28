# Without a `warm_start`, the backbone is random.
duration: 2 epochs
model: model.py:Probes
loss: model.py:probe_loss
freeze: backbone
data:
  train: {use: data.py:fashion_mnist, part: train}
  eval:
    val: {use: data.py:fashion_mnist, part: val}
    test: {use: data.py:fashion_mnist, part: test}
  batch_size: 128
optimizer: {name: momentum, lr: 0.02, schedule: cosine}
eval: {every: 2 epochs, batch_size: 250}

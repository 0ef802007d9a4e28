extends: digits.yaml
duration: 1 epoch
model: {use: model.py:LineReader, width: 64, layers: 2, directions: 2, words: true}
loss: model.py:line_loss
predict: model.py:read_line
data:
  train: {use: data.py:lines, part: train, count: 24000}
  eval:
    val: {use: data.py:lines, part: val, count: 500}
    test: {use: data.py:lines, part: test, count: 1400}
  batch_size: 16
  buckets: 4
  transform: {use: ink.py:distort, tilt: 0.02}
optimizer:
  lr: 1e-2
  schedule: {factor: 0.06}
callbacks:
  - {use: decoding.py:error_rate, part: val, count: 500}
  - {use: decoding.py:error_rate, part: test, count: 1400}

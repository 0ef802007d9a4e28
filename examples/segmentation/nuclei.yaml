duration: 60 epochs
model: {use: unet.py:UNet, width: 16}
loss: {use: onward.losses:Segmentation, hardest: 0.5}
recompute: down/0
data:
  train: {use: nuclei.py:nuclei, part: train}
  eval:
    val: {use: nuclei.py:nuclei, part: val}
    test: {use: nuclei.py:nuclei, part: test}
  batch_size: 8
  preprocess: nuclei.py:add_contrast
  transform: {use: nuclei.py:crop_and_turn, size: 48}
optimizer:
  name: adam
  lr: {1: 4e-3, 41: 1e-3, 54: 2e-4}
eval: {every: 20 epochs}

duration: 60 epochs
model: {use: unet.py:UNet, width: 16}
loss: {use: onward.losses:Segmentation, hardest: 0.25}
recompute: [down/*, up/*]
data:
  train: {use: nuclei.py:nuclei, part: train}
  eval:
    val: {use: nuclei.py:nuclei, part: val}
    test: {use: nuclei.py:nuclei, part: test}
  batch_size: 16
  preprocess: nuclei.py:add_contrast
  transform: {use: nuclei.py:crop_and_turn, size: 32}
optimizer:
  name: adam
  lr: {1: 5e-3, 43: 1e-3, 55: 2e-4}
eval: {every: 20 epochs}

duration: 8 epochs
model: {use: unet.py:UNet, width: 16, inputs: 6}
loss: {use: onward.losses:Segmentation, hardest: 0.25}
data:
  train: {use: clicks.py:objects, part: train}
  batch_size: 8
  transform: clicks.py:random_clicks
optimizer:
  name: adam
  lr: {1: 5e-3, 7: 5e-4}
callbacks:
  - {use: clicks.py:iou_by_clicks, part: val, every: 8 epochs}
  - {use: clicks.py:iou_by_clicks, part: test, every: 8 epochs}

# @package _global_
# Pre-training for transfer=run: recognition only, with rotations of up to 360°. For other data,
# add protocol=folders. transfer=sar and transfer=hybrid run it automatically.
protocol: three_class
loss:
  segmentation: 0
recipe:
  balance: false
  least_crops: 2048
augment:
  shift: 4
  rotate: 180
  flip: false
  clutter: 0
  shade: 0
  saturate: 1
  gamma: 0
trainer:
  max_epochs: 8

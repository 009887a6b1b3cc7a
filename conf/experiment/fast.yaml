# @package _global_
# The shortest run that reaches the multi-task paper's 99.13% on soc. It trains only recognition,
# with light augmentation.
defaults:
  - override /model: compact_small

data:
  crop: 64
loss:
  segmentation: 0
recipe:
  lr: 1e-2
augment:
  shift: 2
  rotate: 0
  flip: false
  shade: 0.3  # Without added clutter and shade, unknown vehicles get the status ok.
trainer:
  max_epochs: 6

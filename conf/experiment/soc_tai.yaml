# @package _global_
defaults:
  - override /model: tai_sarnet
  - override /paper: tai_sarnet

protocol: soc_variants
data:
  crop: 64
loss:
  segmentation: 0
augment:
  flip: false  # These augmentations reduce accuracy in a 12-epoch run.
  rotate: 0
  clutter: 0
  shade: 0
trainer:
  max_epochs: 12

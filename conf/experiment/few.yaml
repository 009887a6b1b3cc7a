# @package _global_
# Few-shot recognition, with data.per_class labelled chips per class.
defaults:
  - override /model: compact_dilated

swap_clutter: true
data:
  crop: 64
loss:
  segmentation: 0
recipe:
  turn: 10
  least_crops: 4096
augment:
  rotate: 30
  stretch: 0.12
  scatterers: 0.4
  shade: 0.3
trainer:
  max_epochs: 16

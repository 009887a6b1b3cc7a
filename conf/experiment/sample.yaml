# @package _global_
# SAMPLE's synthetic-to-measured benchmark. data.measured is its parameter K.
defaults:
  - override /model: compact_small

protocol: sample
data:
  crop: 40  # It excludes most of the shadow, where simulated trucks have multipath returns.
loss:
  segmentation: 0
recipe:
  exponent: 1
  label_smoothing: 0.3
  lr: 8e-3
  crops_per_class: 160
augment:  # The simulation gets the target's outline right, but not the strength of its scatterers.
  shift: 1
  rotate: 0
  flip: false
  clutter: 0
  shade: 0
  saturate: 1
  gamma: 0
  scatterers: 0.8
  clip: 0.1
  noise: 0.3
trainer:
  max_epochs: 10

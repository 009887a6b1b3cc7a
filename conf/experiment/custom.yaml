# @package _global_
# For data sets other than MSTAR. It assumes neither shadows nor a look direction.
defaults:
  - override /model: compact_small

protocol: folders
data:
  crop: auto
  bands: all
  near_copies: together
  conflicts: leave_out
  calibration_fraction: 0.2  # On such data, a network overfits its training chips.
loss:
  segmentation: 0
recipe:
  match_depression: false
  least_crops: 2048
augment:
  rotate: 10
  clutter: 0
  shade: 0
  saturate: 1
  gamma: 0
trainer:
  max_epochs: 7

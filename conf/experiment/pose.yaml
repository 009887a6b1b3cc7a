# @package _global_
# Recognition and azimuth, on chips whose azimuth is known, such as Phoenix files.
defaults:
  - override /model: compact_small

protocol: three_class
loss:
  segmentation: 0
  azimuth: 1
trainer:
  max_epochs: 30

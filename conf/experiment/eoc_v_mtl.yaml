# @package _global_
defaults:
  - /conditions: extended

protocol: eoc_v
trainer:
  max_epochs: 30

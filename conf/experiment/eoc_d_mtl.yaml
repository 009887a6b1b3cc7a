# @package _global_
defaults:
  - /conditions: extended

protocol: eoc_d
trainer:
  max_epochs: 30

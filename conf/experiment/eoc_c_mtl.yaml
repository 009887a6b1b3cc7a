# @package _global_
defaults:
  - /conditions: extended

protocol: eoc_c
trainer:
  max_epochs: 30

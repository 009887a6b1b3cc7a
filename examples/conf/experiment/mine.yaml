# @package _global_
defaults:
  - override /model: tiny

protocol: three_class
trainer:
  max_epochs: 3

# @package _global_
model:
  name: alexnet
recipe:
  optimizer: adamw
  lr: 3e-4

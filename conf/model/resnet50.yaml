# @package _global_
model:
  name: resnet50
recipe:
  optimizer: adamw
  lr: 4e-3

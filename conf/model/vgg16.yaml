# @package _global_
model:
  name: vgg16
recipe:
  optimizer: adamw
  lr: 1e-4

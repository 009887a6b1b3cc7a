# @package _global_
model:
  name: mobilenet
recipe:
  optimizer: adamw
  lr: 4e-3

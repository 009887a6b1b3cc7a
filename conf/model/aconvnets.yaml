# @package _global_
model:
  name: aconvnets
recipe:
  optimizer: adamw
  lr: 2e-3

# @package _global_
# The size in TAI-SARNET's comparison: 1,134,806 parameters for ten classes at 64×64.
model:
  name: lenet
  widths: [32, 64]
  dense: [100]
recipe:
  optimizer: adamw
  lr: 2e-3

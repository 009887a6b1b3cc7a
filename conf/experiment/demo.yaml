# @package _global_
# A short run on simulated chips, even if real data is available.
data:
  root: simulated
  simulated_chips: 100
trainer:
  max_epochs: 10

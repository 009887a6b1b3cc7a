# @package _global_
# Training on subsets, from scratch and with each transfer method. Requires transfer.optical=DIR.
defaults:
  - override /experiment: soc_tai

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/small_samples
  sweeper:
    params:
      seed: 0,1,2
      transfer: none,imagenet,sar,hybrid
      data.fraction: 1/2,1/3,1/4,1/8,1/16,1/32

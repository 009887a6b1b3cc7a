# @package _global_
# TAI-SARNET's first ablation: the dilation rate.
defaults:
  - override /experiment: soc_tai

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/dilation
  sweeper:
    params:
      seed: 0,1,2
      model.dilation: 1,2,4,6

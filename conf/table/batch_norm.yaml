# @package _global_
# TAI-SARNET's fourth ablation: with and without batch norm.
defaults:
  - override /experiment: soc_tai

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/batch_norm
  sweeper:
    params:
      seed: 0,1,2
      model.batch_norm: true,false

# @package _global_
# TAI-SARNET's second ablation: the number of Atrous-Inception modules.
defaults:
  - override /experiment: soc_tai

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/modules
  sweeper:
    params:
      seed: 0,1,2
      model.modules: 0,1,2,3

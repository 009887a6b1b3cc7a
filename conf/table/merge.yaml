# @package _global_
# TAI-SARNET's third ablation: how the branches merge.
defaults:
  - override /experiment: soc_tai

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/merge
  sweeper:
    params:
      seed: 0,1,2
      model.merge: concatenate,add,multiply,average,minimum,maximum

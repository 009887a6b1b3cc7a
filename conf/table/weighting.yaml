# @package _global_
# The four multi-task loss weighting methods.
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/weighting
  sweeper:
    params:
      seed: 0,1,2
      weighting: fixed,uncertainty,dwa,pcgrad

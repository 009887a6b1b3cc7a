# @package _global_
# The classical methods that the multi-task paper compares with.
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/baselines
  sweeper:
    params:
      seed: 0,1,2
      baseline: svm,adaboost,otsu,canny

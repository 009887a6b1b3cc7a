# @package _global_
# Accuracy on SAMPLE against K, the fraction of the training chips that are measured.
defaults:
  - override /experiment: sample

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/sample_measured
  sweeper:
    params:
      data.measured: 0,0.05,0.1,0.25,0.5,1
      seed: 100,101,102

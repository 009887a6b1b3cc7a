# @package _global_
# Rejection of an unknown vehicle on SAMPLE, with each class held out of training in turn.
defaults:
  - override /experiment: sample

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/sample_unknown
  sweeper:
    params:
      data.unknown_classes: 2s1,bmp2,btr70,m1,m2,m35,m548,m60,t72,zsu23
      seed: 100,101,102

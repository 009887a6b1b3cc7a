# @package _global_
# Training methods on SAMPLE, with one network and recipe. supervised is the row without adaptation.
defaults:
  - override /experiment: sample_adapt

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/sample_methods
  sweeper:
    params:
      method: supervised,mixup,supervised_contrastive,coral,dann,mean_teacher,fixmatch,self_training
      seed: 100,101,102

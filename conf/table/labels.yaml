# @package _global_
# Accuracy against the number of labels per class, with and without unlabelled chips.
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/labels
  sweeper:
    params:
      experiment: few,few_unlabelled,soc_tai,best
      seed: 0,1,2
      data.per_class: 1,2,5,9,20,40

protocol: soc
swap_clutter: true

# @package _global_
# Multi-task training compared with single-task training.
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/loss_weights
  sweeper:
    params:
      seed: 0,1,2
      loss: "{recognition:1,segmentation:0},{recognition:1,segmentation:0.1},{recognition:1,segmentation:1},{recognition:1,segmentation:10},{recognition:0,segmentation:1}"

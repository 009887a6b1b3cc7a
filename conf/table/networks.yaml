# @package _global_
# TAI-SARNET compared with other networks.
defaults:
  - override /experiment: soc_tai

recipe:
  optimizer: adamw  # The same for all models, each with its own learning rate.
data:
  val_fraction: 0.25  # As in the paper.
trainer:
  max_epochs: 40  # The larger networks converge far more slowly than TAI-SARNET.

hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/networks
  sweeper:
    params:
      seed: 0,1,2
      model: tai_sarnet,lenet,aconvnets,alexnet,vgg16,resnet50,mobilenet

# @package _global_
# The training recipe of the experiment's paper, from the config group `paper`, with no additions.
defaults:
  - /defaults@recipe: recipe
  - /defaults@augment: augment
  - _self_

recipe:
  name: paper
  optimizer: ${paper.optimizer}
  lr: ${paper.lr}
  weight_decay: 0
  schedule: ${paper.schedule}
  balance: ${paper.balance}
  crops_per_class: ${paper.crops_per_class}
  least_crops: 0
  label_smoothing: 0
  init: ${paper.init}
  exponent: 1
augment:
  shift: ${paper.shift}
data:
  val_fraction: ${paper.val_fraction}
trainer:
  max_epochs: ${paper.epochs}

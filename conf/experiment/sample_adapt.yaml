# @package _global_
# experiment=sample plus the measured chips at 14° to 16°, without their labels.
defaults:
  - sample

data:
  unlabelled: rest
recipe:
  balance: false  # The pool's classes are unequal, and its pseudo-labels should stay so.
augment:
  shade: 0.5
self_training:
  neighbours: 12
  share: 1
trainer:
  max_epochs: 20

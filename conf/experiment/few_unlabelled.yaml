# @package _global_
# experiment=few plus self-training on the unsampled training chips. Requires data.per_class.
defaults:
  - few

data:
  unlabelled: rest

# @package _global_
# One network and one recipe for every protocol, using all training chips.
defaults:
  - override /model: compact_dilated

recipe:
  despike: true
  turn: 8
  shift_turned: true
augment:
  rotate: 10
  stretch: 0.04
  scatterers: 0.55
  occlude: 14
  clutter: 2.5
  grain: true
  shade: 0.1
  steep:
    shorten_shadow: 1.5
    scatterers: 0.3
    fade: 2
    occlude: 26
    shade: 0.3
trainer:
  max_epochs: 28

# @package _global_
# For test chips that differ from the training chips in clutter, depression or serial.
recipe:
  despike: true
  floor: 0.5
augment:
  stretch: 0.04
  steepen: 0.2
  occlude: 16
  clutter: 2.5
  shade: 0.3

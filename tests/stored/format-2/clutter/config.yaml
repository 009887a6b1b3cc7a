name: best
seed: 0
protocol: three_class
baseline: null
compile: null
cuda_graphs: auto
swap_clutter: false
model:
  name: compact
  width: 4
  head_dilation: 2
weighting:
  name: fixed
data:
  root: simulated
  masks: null
  dataset: auto
  options: {}
  crop: 64
  depression: null
  unlabelled: null
  clutter: /tmp/format-2/clutter-scenes
  shrink: auto
  shadow: true
  simulated_chips: 16
  measured: 0.0
  channels: magnitude
  bands: null
  fraction: 1.0
  per_class: null
  val_fraction: 0.0
  test_fraction: 0.2
  seed: null
  near_copies: once
  conflicts: refuse
  class_level: null
  variable: null
  labels: null
  rendering: null
  polarisations: null
loss:
  recognition: 1.0
  segmentation: 3.0
  azimuth: 0.0
tasks:
  recognition:
    loss: null
  segmentation:
    loss: null
  azimuth:
    loss: null
recipe:
  optimizer: muon
  lr: 0.005
  weight_decay: 0.05
  schedule: one_cycle
  plateau_threshold: 0.0
  scored_epoch: best
  batch_size: 16
  balance: true
  crops_per_class: null
  least_crops: 192
  exponent: 0.5
  standardise: true
  despike: true
  floor: 0.0
  name: modern
  label_smoothing: 0.1
  init: default
  norm_momentum: null
  turn: 8.0
  shift_turned: true
  match_depression: true
augment:
  shift: 4
  rotate: 10.0
  stretch: 0.04
  steepen: 0.0
  shorten_shadow: 0.0
  flip: true
  scatterers: 0.55
  fade: 0.0
  occlude: 14.0
  clutter: 2.5
  grain: true
  shade: 0.1
  saturate: 8.0
  gamma: 0.3
  extra: {}
  steep:
    shorten_shadow: 1.5
    scatterers: 0.3
    fade: 2.0
    occlude: 26.0
    shade: 0.3
self_training:
  rounds: 10
  neighbours: 6
  pixels: 0.75
  share: 0.95
transfer:
  name: none
  source: null
  freeze: false
  epochs: 8
  optical: null
trainer:
  max_epochs: 8
  max_steps: -1
  accelerator: cpu
  devices: 1
  precision: 32
  enable_progress_bar: false
  benchmark: false
  gradient_clip_val: null
  accumulate_grad_batches: 1

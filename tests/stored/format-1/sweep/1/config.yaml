name: fast
seed: 1
protocol: three_class
baseline: null
compile: null
data:
  root: simulated
  masks: null
  shadow: true
  crop: 48
  fraction: 1.0
  per_class: null
  val_fraction: 0.0
  test_fraction: 0.2
  simulated_chips: 16
model:
  name: compact
  width: 4
loss:
  recognition: 1.0
  segmentation: 0.0
recipe:
  name: modern
  optimizer: muon
  lr: 0.01
  weight_decay: 0.05
  schedule: one_cycle
  batch_size: 16
  balance: true
  crops_per_class: null
  least_crops: 192
  label_smoothing: 0.1
  init: default
  exponent: 0.5
  despike: false
  floor: 0.0
  turn: 0.0
augment:
  shift: 2
  rotate: 0.0
  stretch: 0.0
  steepen: 0.0
  flip: false
  occlude: 0.0
  clutter: 0.0
  shade: 0.0
  saturate: 8.0
  gamma: 0.3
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

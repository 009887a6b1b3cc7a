# docs/settings.md lists and explains every setting, and src/sarmtl/settings.py defines them.
# Later entries take precedence: an experiment overrides the defaults, and recipe=paper overrides
# the experiment.
defaults:
  - defaults: all
  - _self_
  - model: multi_task
  - paper: multi_task
  - transfer: none
  - weighting: fixed
  - method: auto
  - experiment: soc_mtl
  - recipe: modern
  - table: null
  - override hydra/job_logging: plain

name: ${hydra:runtime.choices.experiment}
resume: null  # Directory of an unfinished run.
objective: null  # The val_ metric that a job returns to a hyperparameter search.

augment:  # The augmentation of the default recipe.
  shift: 4
  rotate: 5
  flip: true
  clutter: 1
  shade: 0.6
  saturate: 8
  gamma: 0.3

hydra:
  output_subdir: null  # The run writes config.yaml after checking that its directory is unused.
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_${hydra.runtime.choices.experiment}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_sweep
  callbacks:
    folders:
      _target_: sarmtl.train.Folders

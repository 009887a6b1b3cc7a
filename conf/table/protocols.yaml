# @package _global_
# The multi-task paper's four protocols.
hydra:
  mode: MULTIRUN
  sweep:
    dir: runs/tables/protocols
  sweeper:
    params:
      seed: 0,1,2
      experiment: soc_mtl,eoc_d_mtl,eoc_c_mtl,eoc_v_mtl

_target_: sarmtl.examples.coral.Coral

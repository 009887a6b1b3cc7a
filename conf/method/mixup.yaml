_target_: sarmtl.examples.mixup.Mixup

_target_: sarmtl.examples.mean_teacher.MeanTeacher

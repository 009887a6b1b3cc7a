name: multi_task
widths: [16, 32, 64]
kernels: [5, 3, 3]
dilations: [1, 1, 3]
head_width: 128

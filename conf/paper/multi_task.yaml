# Wang et al. 2020. The paper states neither the optimiser nor the number of epochs.
optimizer: adam
lr: 1e-3
schedule: step
epochs: 6
init: gaussian
balance: true
crops_per_class: 2700
shift: 20  # any 88×88 crop of 128×128
val_fraction: 0

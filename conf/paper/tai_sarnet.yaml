# Ying et al. 2020. The paper does not state the initialisation.
optimizer: rmsprop
lr: 1e-4
schedule: plateau
epochs: 250
init: glorot
balance: false
crops_per_class: null
shift: 0
val_fraction: 0.25

# Depression change from 17° to 45°, the largest depression in MSTAR.
train:
  count: 1195
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]
test:
  count: 1212
  depressions: [45]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]

# Depression change from 17° to 45°, without the T72.
train:
  count: 896
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    ZSU23-4: [d08]
test:
  count: 909
  depressions: [45]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    ZSU23-4: [d08]

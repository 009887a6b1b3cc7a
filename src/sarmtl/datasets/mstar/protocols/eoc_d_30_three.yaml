# Depression change from 17° to 30°, without the T72.
train:
  count: 896
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    ZSU23-4: [d08]
test:
  count: 863
  depressions: [30]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    ZSU23-4: [d08]

# A large depression change (17° to 30°), with the same serials in both splits.
train:
  count: 1195
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]
test:
  count: 1151
  depressions: [30]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]

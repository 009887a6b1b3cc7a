# A large depression change (17° to 30°) and a different T72 serial, as in the multi-task paper.
train:
  count: 1128
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [132]
    ZSU23-4: [d08]
test:
  count: 1151
  depressions: [30]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]

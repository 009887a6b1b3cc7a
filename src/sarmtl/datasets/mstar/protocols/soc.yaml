# Standard operating conditions: ten classes, with the same serials at 17° and 15° depression.
train:
  count: 2747
  depressions: [17]
  serials:
    2S1: [b01]
    BMP2: [9563]
    BRDM2: [E-71]
    BTR60: [k10yt7532]
    BTR70: [c71]
    D7: [92v13015]
    T62: [A51]
    T72: [132]
    ZIL131: [E12]
    ZSU23-4: [d08]
test:
  count: 2425
  depressions: [15]
  serials:
    2S1: [b01]
    BMP2: [9563]
    BRDM2: [E-71]
    BTR60: [k10yt7532]
    BTR70: [c71]
    D7: [92v13015]
    T62: [A51]
    T72: [132]
    ZIL131: [E12]
    ZSU23-4: [d08]

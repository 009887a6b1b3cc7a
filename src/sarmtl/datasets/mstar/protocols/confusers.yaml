# three_class plus two out-of-distribution vehicles that the model should reject.
train:
  count: 698
  depressions: [17]
  serials:
    BMP2: [9563]
    BTR70: [c71]
    T72: [132]
test:
  count: 587
  depressions: [15]
  serials:
    BMP2: [9563]
    BTR70: [c71]
    T72: [132]
unknown:
  count: 548
  depressions: [15]
  serials:
    2S1: [b01]
    ZIL131: [E12]

# The three classes of the first MSTAR release.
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

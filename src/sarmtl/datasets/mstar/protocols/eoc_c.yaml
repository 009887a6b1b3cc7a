# The multi-task paper's configuration variants, which A-ConvNets calls version variants.
train:
  count: 996
  depressions: [17]
  serials:
    BMP2: [9563]
    BRDM2: [E-71]
    BTR70: [c71]
    T72: [132]
test:
  count: 3569
  depressions: [15, 17]
  serials:
    BMP2: [9566, c21]
    T72: [812, A04, A05, A07, A10]

# The multi-task paper's version variants, which A-ConvNets calls configuration variants.
train:
  count: 996
  depressions: [17]
  serials:
    BMP2: [9563]
    BRDM2: [E-71]
    BTR70: [c71]
    T72: [132]
test:
  count: 2710
  depressions: [15, 17]
  serials:
    T72: [s7, A32, A62, A63, A64]

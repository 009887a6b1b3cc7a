# Articulated vehicles (turrets rotated, hatches open), tested at 30° depression.
train:
  count: 1195
  depressions: [17]
  serials:
    2S1: [b01]
    BRDM2: [E-71]
    T72: [A64]
    ZSU23-4: [d08]
test:
  - count: 118
    depressions: [30]
    scene: 2
    serials:
      ZSU23-4: [d08]
  - count: 266
    depressions: [30]
    scene: 3
    serials:
      BRDM2: [E-71]
      T72: [A64]

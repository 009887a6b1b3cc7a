# Pre-training on three MSTAR classes, rotated through 360°.
name: sar

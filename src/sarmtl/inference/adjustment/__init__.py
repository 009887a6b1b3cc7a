"""Estimate and correct the scale, intensity scale, centring and orientation of each chip.

Each correction is estimated from the chip's pixels alone. It depends neither on the network's
outputs nor on the other inputs.
"""

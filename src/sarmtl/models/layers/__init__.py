"""Convolution blocks, pooling layers and utilities that adapt existing layers."""

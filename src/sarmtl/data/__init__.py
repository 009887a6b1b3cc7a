"""Chip records, pixel conversion and splits, independent of any specific dataset and of torch."""

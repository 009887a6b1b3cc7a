"""Implementations of the `sarmtl` subcommands, and support for Hydra sweeps."""

"""The MSTAR dataset: chip counts, naming conventions, protocols and published results."""

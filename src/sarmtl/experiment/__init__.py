"""Build and run one experiment from validated settings."""

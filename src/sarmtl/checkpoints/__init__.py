"""Save, load and migrate checkpoints."""

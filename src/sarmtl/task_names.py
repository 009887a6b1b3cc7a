"""Names of the built-in tasks that other modules depend on."""

RECOGNITION = "recognition"
SEGMENTATION = "segmentation"

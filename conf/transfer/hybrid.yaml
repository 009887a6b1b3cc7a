# Pre-training on the rotated chips of transfer=sar, mixed with the images in transfer.optical.
name: hybrid

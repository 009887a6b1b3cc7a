# The first four layers of TAI-SARNET, from ImageNet's Inception-v3.
name: imagenet

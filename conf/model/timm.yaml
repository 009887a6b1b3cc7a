# @package _global_
model:
  name: timm
  architecture: resnet18
  input_size: null  # By default, only networks with a fixed input size get resized crops.
  pretrained: false  # true downloads the architecture's weights from Hugging Face.
  weights: null  # A safetensors file or a torch state dict.
recipe:
  optimizer: adamw
  lr: 1e-3

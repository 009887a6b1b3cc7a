# PCGrad (Yu et al. 2020) from TorchJD: removes conflicting components of the backbone gradients.
name: pcgrad
aggregator: null  # Or the _target_ of another TorchJD aggregator.

# Keeps the defaults of config.yaml and the overrides of the experiment.
name: modern

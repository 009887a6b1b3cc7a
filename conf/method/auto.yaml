# self_training if data.unlabelled is set, and otherwise supervised.
name: auto

# Its settings are in the section self_training.
name: self_training

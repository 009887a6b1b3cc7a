# The whole network in transfer.source, with an output added for each new class.
name: finetune

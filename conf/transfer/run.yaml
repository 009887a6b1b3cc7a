# The backbone of the earlier run in transfer.source.
name: run

# The sum of the task losses, weighted by loss.NAME.
name: fixed

name: tai_sarnet
dilation: 4
modules: 1
merge: maximum  # or concatenate, add, multiply, average, minimum
batch_norm: true

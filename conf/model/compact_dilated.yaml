name: compact
width: 32
head_dilation: 2

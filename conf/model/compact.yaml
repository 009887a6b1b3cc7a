name: compact
width: 32

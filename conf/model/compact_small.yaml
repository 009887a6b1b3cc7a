name: compact
width: 16

name: dann
width: 128
strength: 1

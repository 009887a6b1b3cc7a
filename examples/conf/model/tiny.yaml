name: tiny
width: 32

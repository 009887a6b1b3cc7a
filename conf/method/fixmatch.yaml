name: fixmatch
threshold: 0.95

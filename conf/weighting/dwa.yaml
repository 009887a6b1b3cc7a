# Dynamic weight averaging: tasks whose loss decreases more slowly get larger weights
# (Liu et al. 2019).
name: dwa
temperature: 2

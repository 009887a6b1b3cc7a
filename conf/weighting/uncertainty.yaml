# Each weight is also divided by a learnt variance (Kendall et al. 2018).
name: uncertainty

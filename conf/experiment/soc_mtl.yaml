# @package _global_
protocol: soc

"""Finds what is true of each tensor of a program, and chooses its format from that.

Start at `facts.py`, which gathers the bounds, the sizes and the sensitivity of each tensor.
`solver/` then gives each tensor a dtype and a power of two.
"""

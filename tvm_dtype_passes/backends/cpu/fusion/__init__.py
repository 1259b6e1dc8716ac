"""Decides which nodes share a kernel, and how its data lies in memory. It imports no TVM.

A program goes in, and one that calls kernels comes out. `terms.py` has the form in which a kernel
is described, and `partition.py` the decisions. Start with the first.
"""

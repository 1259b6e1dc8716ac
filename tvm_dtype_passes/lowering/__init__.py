"""What TVM gets wrong, and how to write a program so that it does not.

`working_dtypes.py` says in which dtype each op works, and `definitions.py` writes ops in simpler
ones. Start at `legalize.py`, which applies both to a program.
"""

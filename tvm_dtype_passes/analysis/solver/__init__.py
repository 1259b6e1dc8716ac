"""Gives each tensor a dtype and a power of two, in every mode and for every target.

`problem.py` says what goes in and what comes out. `windows.py` finds the powers that suit each
tensor, and `assign.py` goes through the nodes. It tries the power 1, then another, and then the
mode's fallback: a run-time scale from `scaled_steps.py`, float32, or an `Error`.
"""

"""Finds the scale and the zero point that a graph holds for an integer input or output."""

from .inputs import of_input
from .outputs import Get, of_output

__all__ = ["Get", "of_input", "of_output"]

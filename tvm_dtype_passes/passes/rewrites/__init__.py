"""Rewrites what no power of two would fit into float16, and keeps the model's meaning.

`passes/preparing.py` has their order.
"""

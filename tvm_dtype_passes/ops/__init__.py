"""What we know of each op, as tables. Imports no TVM."""

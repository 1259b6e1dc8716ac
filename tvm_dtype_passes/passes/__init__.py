"""One pass a file: a function from a program to a program, and a few lines that make it a Pass."""

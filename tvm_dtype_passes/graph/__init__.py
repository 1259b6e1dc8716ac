"""The neutral form of a module, in which every decision is made. Imports no TVM."""

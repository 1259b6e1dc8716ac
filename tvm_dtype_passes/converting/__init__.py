"""`to_onnx`: ONNX as one more IR that the passes read and write. Start at `convert.py`.

`reader.py` gives a program with one node for each node of the file, and `writer.py` writes that
back. The importer's program for the same file says what each tensor means, and `onnx_subject.py`
joins the two.
"""

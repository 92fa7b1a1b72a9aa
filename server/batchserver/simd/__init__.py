"""Compiled kernels: the compiler (`compiler.py`), explicit vector operations (`vectors.py`), and noise."""

"""Compiled kernels: the compiler, explicit vector operations, and noise."""

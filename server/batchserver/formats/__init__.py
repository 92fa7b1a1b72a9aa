"""Readers of file formats. They take bytes, and know nothing of sources or pipelines."""

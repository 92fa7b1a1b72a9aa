"""Parquet and Arrow files, as Hugging Face keeps datasets. A record is a row."""

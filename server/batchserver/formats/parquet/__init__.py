"""As much of Parquet as it takes to read one binary value without the rest of its column."""

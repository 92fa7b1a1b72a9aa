"""Sources whose records are the rows of a file."""

"""Code that several sources share for finding, naming and reading files."""

"""Sources that walk a folder of loose files."""

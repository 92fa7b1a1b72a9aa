"""The arithmetic of a run: from steps to addresses, and the saved cursor. No torch and no I/O."""

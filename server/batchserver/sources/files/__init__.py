"""What the sources share that read files: finding them by pattern or split, reading them, and the spool."""

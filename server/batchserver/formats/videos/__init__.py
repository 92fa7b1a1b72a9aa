"""Video containers: opening them, and finding their frames and times."""

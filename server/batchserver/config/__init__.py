"""Reading and validating configs, and the presets that ship with the server."""

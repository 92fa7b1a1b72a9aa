"""The keys of a config, the files that hold one, and the presets."""

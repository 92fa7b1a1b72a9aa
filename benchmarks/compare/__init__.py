"""batchserver beside other loaders: the same images, work and cores."""

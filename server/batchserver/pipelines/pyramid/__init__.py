"""PixelFlow's pipeline."""

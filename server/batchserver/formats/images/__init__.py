"""Image headers, and opening images with Pillow."""

"""The built-in steps on one image. `STEP_TYPES` in the parent package lists them."""

"""The pipelines of NeMo's Stable Diffusion and SDXL."""

"""Batches that are filled to a budget of tokens: `planner` packs the histogram, `order` places the records."""

"""Batches filled to a budget of tokens: `planner` packs the histogram, and `order` places the records."""

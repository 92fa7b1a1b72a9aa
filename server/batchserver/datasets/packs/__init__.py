"""Packs are batches that are filled up to a budget of tokens.

`planner.py` decides how many samples of each size go in each pack, and `order.py` assigns records to them.
"""

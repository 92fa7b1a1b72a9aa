"""The orders of `order.weights` and `order.balance`.

`stored.py` reads the records' weights once and keeps them in the index. `orders.py` shuffles a pass's slots,
and `allotting.py` decides which record each slot has.
"""

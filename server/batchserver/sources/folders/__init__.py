"""Sources that find their records by listing a folder of loose files.

`folder/` is the general source. `image_folder.py` and `caption_folder.py` are older and cannot be aliases of
it, because their record names, order and locators differ, and stored cursors depend on those. All three share
`files/walking.py` for listing, `captions.py` for caption files, and `pairs.py` for recognising masks.
"""

"""The built-in steps on one image. `STEP_TYPES` in the parent package lists them.

`../arguments.py` has common types for a step's arguments. The base class depends on what the step does:

- To change colours, derive from `Step`. Call `canvas.paint(pixels)`, or edit `canvas.pixels()` in place. Both
  are uint8 `[H, W, 3]`.
- To resize, crop, pad or flip, derive from `GeometricStep`, and call `canvas.move` with an operation from
  `imaging/operations.py`. Entries that follow this one repeat the operation. If the size changes, override
  `size_after`, with which the recipe checks at startup that images can be stacked.
- A random crop or flip that often comes first can also derive from `FramingStep`. It then draws for a whole
  batch at once, as arrays.
- To come after `normalize`, override `apply_to_floats` instead of `apply`.
- A step that takes no draws and always runs should also derive from `DeterministicStep`. It then runs in
  evaluation too, and the cache can store its result.
- A step on the whole batch derives from `BatchStep`. `../mixing.py` has the examples.
"""

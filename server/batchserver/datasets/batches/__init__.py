"""Turns the records that an address names into a batch.

Every record takes the same route, whether it is served, is a substitute, or is read by `check` or `warm`:

    stage    does                                                        runs for
    load     takes the record from the cache, or else from its source    every record
    prepare  calls `Pipeline.prepare`, and caches the result if it can   records that were not in the cache
    sample   calls `Pipeline.sample`, which makes the random draws       every good record
    render   computes the lazy pictures, straight into the batch         the built-in image pipelines
    map      calls the user's `map` function, if the config has one      every good record
    collate  calls `Pipeline.collate`, and writes the batch's header     the whole batch

`loading.py` has the first stage, which waits for storage, and `building.py` has the others, which compute.
`Dataset.fetch` runs the first and `Dataset.build` the others, so that a worker can load one batch while it
builds another. `warm` stops after the prepare stage.

Any stage before collate may find that a record is bad, and the later stages then skip it. Before collate,
`substitutes.py` replaces each bad record with another, which it sends along this route from the start. With
`on_error: raise`, or in an evaluation dataset, `Dataset.build` fails the batch instead.

A built-in image pipeline only *plans* its pictures in the sample stage (`PipelineHooks.plan`). The render
stage then knows which box of each image is needed, and reads from the cache, or decodes, only that. If those
rows of a cache entry turn out to be damaged, the record is loaded again and takes the route from the start.

The caller follows the progress through an `Observer` (`observer.py`).

A batch depends only on its address and on the records' bytes. It does not depend on what the cache holds, on
how the records were grouped for rendering, or on failures of storage.
"""

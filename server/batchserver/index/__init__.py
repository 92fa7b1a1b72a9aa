"""The index: which records a source has, in which buckets, and where each one is stored.

Reading through a large source is slow, so the server does it once and stores the result in `index_dir`.

Terms:

- A *part* is a piece of a source that can be scanned on its own, such as a shard or a class folder. Listing
  the parts is cheap. Each has a name, a size and a *stamp*, which is a modification time or an ETag.
- The *selection* is every setting that decides which records are kept and in which bucket: the source's
  `fields`, `where`, `exclude`, `portion` and `version`, and the pipeline's needs and filters.
- A *scan* reads one part and applies the selection. It writes the names and locators of the records that it
  keeps to a *table*, and counts the others by the reason for which they are *left out*.
- A *build* scans all parts and writes a *manifest*, which lists the parts with their tables and counts.
- A *snapshot* is a manifest together with its tables. It gives each record a number.
- The *fingerprint* names a snapshot. It is a digest of `version` and of the parts' positions, names, sizes
  and tables. Cursors hold it, and a config can *pin* it with `snapshot: <fingerprint>`.
- The *findings* are what a build learned besides the records: class labels, data warnings, and the version of
  the *scan rules*. A release raises that version when a bug fix changes what a scan finds.

Files in `index_dir`:

    tables/<xx>/<digest>            a table, named by a digest of its records
    snapshots/<fingerprint>         a manifest
    selections/<fingerprint>-<key>  shows that a selection gave this snapshot, and holds what it left out
        ... .findings               the snapshot's findings under that selection
    scans/<xx>/<key>                the scan of one part with one size and stamp, for later builds to reuse
    latest/<key>                    the last build of a source at one location with one selection
        ... .scans, .rescan, .code  see `BuildDocuments`
    joins/<key>                     a table that a source joins; see `joins.py`
    tags/<name>                     the fingerprints of all sources of a config; see `cli/tags.py`
    format                          written to test whether the folder is writable

Invariants:

- The same records give the same fingerprint on every machine. Locations, stamps and findings are not in it.
- A snapshot's records never change, and the server deletes no snapshot. Pins and running jobs therefore keep
  working after the data has been indexed again.
- Each file is written atomically, and after the files that it refers to. Builds that race over the same data
  write the same tables, and a killed build leaves its finished scans to the next one. There are no locks.
- Every file has a checksum. A damaged file is rebuilt or reported, and is never served.

Start with `index.py`, which decides which snapshot to serve. `building.py` builds one, with the help of
`scanning/`, and `snapshot.py` reads one. `stored/` defines the file formats.
"""

from batchserver.index.index import Index
from batchserver.index.rescanning import Rescanner
from batchserver.index.scanning.selection import Selector
from batchserver.index.snapshot import Snapshot

__all__ = ["Index", "Rescanner", "Selector", "Snapshot"]

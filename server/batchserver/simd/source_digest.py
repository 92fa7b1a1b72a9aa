"""A digest of the source that a kernel depends on. Numba inlines constants and functions of other files."""

import functools
import os
import re

import xxhash

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# An import at the top level of a module. A search takes a fraction of the time of parsing the module.
_IMPORT = re.compile(r"\n(?:from|import) (batchserver[\w.]*)(?: import (\([^)]*\)|.*))?")


@functools.cache
def source_digest(file: str) -> str:
    """Return a digest of a file and of the modules of this package that it imports, directly or not.

    Call it while the file is being imported. Later, an upgrade may have replaced the code that is running.
    """
    digest = xxhash.xxh3_128()
    files = [file, os.path.join(os.path.dirname(__file__), "machine_code.py")]
    for each in files:  # The list grows as imports are found.
        own_digest, imports = _digest_and_imports(each)
        digest.update(own_digest)
        files.extend(imported for imported in imports if imported not in files)
    return digest.hexdigest()


@functools.cache
def _digest_and_imports(file: str) -> tuple[bytes, list[str]]:
    with open(file, "rb") as opened:
        source = opened.read()
    imports = []
    for parent, names in _IMPORT.findall("\n" + source.decode()):
        path = os.path.join(_ROOT, *parent.split("."))
        if not os.path.isdir(path):
            imports.append(f"{path}.py")
            continue
        for name in re.findall(r"\w+", names) or ["__init__"]:
            candidates = (f"{path}/{name}.py", f"{path}/{name}/__init__.py", f"{path}/__init__.py")
            imports.append(next(filter(os.path.exists, candidates)))
    return xxhash.xxh3_128_digest(source), imports

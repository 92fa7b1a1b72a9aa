"""OLD INTERFACE: deleted as soon as its callers have moved."""

from batchserver.sources.files.completeness import missing_files


def check_file_set(files, parts, *_):
    return missing_files(files, parts)

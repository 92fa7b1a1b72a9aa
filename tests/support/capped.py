"""Small inputs that stand for vast ones, each tried under a cap on memory and on CPU time.

Run as a script in an empty folder, it prints as JSON what became of each.
"""

import codecs
import gzip
import io
import json
import pickle
import resource
import struct
import time
import zipfile

import numpy as np
import psutil
import torch

from batchserver.core.records import Needs
from batchserver.formats.pickles import load_pickle
from batchserver.sources.base import IndexEntry
from support.shards import tar_source, write_shard

MIB = 1 << 20
CPU_SECONDS = 20


def doubled(value, times, container=list):
    for _ in range(times):
        value = container([value, value])
    return value


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def deflated(data):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(data)) as plain,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    return file.getvalue()


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def pickles():
    repeated = torch.zeros(1).expand(200 * MIB)
    rebuild, arguments, state = np.zeros(2).__reduce__()
    text = "x" * MIB
    return {
        "a claimed bytearray": b"\x80\x05\x96" + struct.pack("<Q", 3 << 30) + b".",
        "claimed bytes": b"\x80\x05\x8e" + struct.pack("<Q", 3 << 30) + b".",
        "a claimed shape": pickle.dumps(Calls(rebuild, arguments, (1, (1 << 40, 1 << 40), *state[2:]))),
        "shared lists": pickle.dumps(doubled([], 60)),
        "shared tuples in a set": pickle.dumps(Calls(set, ([doubled((), 60, tuple)],))),
        "copies of one text": pickle.dumps([Calls(codecs.encode, (text, "latin1")) for _ in range(3000)]),
        "a shared array": pickle.dumps([np.zeros(MIB, np.uint8)] * 3000),
        "deep lists": b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
        "stride 0": saved({"x": repeated}),
        "stride 0, legacy": saved({"x": repeated}, _use_new_zipfile_serialization=False),
        "stride 0, many": saved([torch.zeros(1).expand(MIB) for _ in range(200)]),
        "a set of stride 0": saved(Calls(set, (repeated,))),
        "a deflated file": deflated(saved(torch.zeros(10 * MIB))),
    }


def read_gz_members():
    member = gzip.compress(bytes(MIB)) * 255
    source = tar_source(write_shard("gz.tar", [(str(n), {"txt.gz": member}) for n in range(32)]))
    (part,) = source.parts({})
    needs = Needs(("txt",))
    source.read(
        [IndexEntry(part, 0, one.name, one.locator) for one in source.scan(part, needs, print)], needs
    )


def outcome(attempt, megabytes=100):
    unlimited = resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS, unlimited))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * MIB, unlimited))
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (unlimited, unlimited))
    return "accepted"


def main():
    patterns = {
        "a long range": "{0..99999999999}.tar",
        "ranges multiplied": "{0..9999}-{0..9999}.tar",
        "alternatives multiplied": "{a,b}" * 40 + ".tar",
        "a number of 5,000 digits": "{0.." + "9" * 5000 + "}.tar",
        "nested braces": "{a," * 2000 + "}" * 2000 + ".tar",
    }
    outcomes = {
        name: outcome(lambda text=text: tar_source(text).parts({})) for name, text in patterns.items()
    }
    outcomes |= {name: outcome(lambda data=data: load_pickle(data)) for name, data in pickles().items()}
    outcomes["gz members"] = outcome(read_gz_members, megabytes=1800)
    for name, data in {
        "array": pickle.dumps(np.zeros(8 * MIB)),
        "tensor": saved(torch.zeros(16 * MIB)),
    }.items():
        for trust in (False, True):
            outcomes[f"{name} without room, trust={trust}"] = outcome(
                lambda data=data, trust=trust: load_pickle(data, trust), megabytes=1
            )
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from batchserver.serving.worker.batch_job import Stagger

FOREVER = 3600


def test_quick_reads_do_not_overlap():
    stagger = Stagger(head_start=FOREVER)
    events = []

    def read(number):
        with stagger.read():
            events.append(number)
            # It lets the other threads run, as a system call would.
            threading.Event().wait(0.001)
            events.append(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, range(32)))
    assert events[0::2] == events[1::2]
    assert sorted(events[0::2]) == list(range(32))


def test_reads_that_wait_for_storage_all_overlap():
    stagger = Stagger()
    all_have_begun = threading.Barrier(16, timeout=60)

    def read(_):
        with stagger.read():
            return all_have_begun.wait()

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(read, range(16))) == list(range(16))


def test_a_failed_read_lets_the_next_begin():
    stagger = Stagger(head_start=FOREVER)
    with suppress(OSError), stagger.read():
        raise OSError
    has_begun = threading.Event()

    def read():
        with stagger.read():
            has_begun.set()

    threading.Thread(target=read, daemon=True).start()
    assert has_begun.wait(60)

"""A server as a client sees it: workers that compute one batch at a time, a link, and faults."""

import json
from dataclasses import dataclass

from batchclient.network.policy.messages import CallFailure, Cause, Delivery
from batchproto import batch_pb2 as pb
from batchproto.framing import CHUNK_BYTES

from .world import Link

SIGNATURE = "ours"
# What the kernels' buffers hold of a stream. The answer to a probe comes after it.
BUFFERED_BYTES = 4 << 20
FAULTS = (
    "dead",
    "frozen",
    "slow",
    "thin",
    "refusing",
    "unavailable",
    "hanging",
    "breaking",
    "full",
    "foreign",
    "starting",
)


@dataclass(eq=False)
class Socket:
    rank: object
    worker: "Worker"
    is_open: bool = True
    sending: int = 0


@dataclass(eq=False)
class Job:
    socket: Socket
    attempt: object
    arrived_at: float = 0.0
    header: pb.Header = None
    sent_bytes: int = 0
    is_over: bool = False


@dataclass
class Data:
    """What all servers have in common."""

    batch_bytes: int = 500_000
    slow_batches: dict = None
    """Extra seconds, by offset."""
    bad_offset: int = None

    def extra_seconds(self, address):
        return self.slow_batches.get(address.offset, 0) if self.slow_batches else 0


class Worker:
    def __init__(self, server, index):
        self.server = server
        self.index = index
        self.jobs = {}
        self.queues = {}
        """Ranks take turns, in the order of this dict."""
        self.computing = None

    def report(self, rank):
        others = sum(job.socket.rank is not rank for job in self.jobs)
        server = self.server
        return pb.Worker(server=server.instance, index=self.index, count=len(server.workers), load=others)

    def enqueue(self, job):
        if not job.is_over:
            self.queues.setdefault(job.socket.rank, []).append(job)
            self.compute_next()

    def compute_next(self):
        server = self.server
        while self.computing is None and self.queues:
            rank = next(iter(self.queues))
            waiting = [job for job in self.queues.pop(rank) if not job.is_over]
            if not waiting:
                continue
            job = self.computing = min(waiting, key=lambda job: job.attempt.request.sequence)
            waiting.remove(job)
            if waiting:
                self.queues[rank] = waiting
            seconds = server.compute_seconds * server.world.rng.uniform(0.9, 1.1)
            seconds *= server.slowdown if server.fault == "slow" else 1
            seconds += server.data.extra_seconds(job.attempt.request.address)
            job.header = pb.Header(
                queue_seconds=server.world.now - job.arrived_at - server.read_seconds,
                read_seconds=server.read_seconds,
                compute_seconds=seconds,
            )
            server.later(seconds, self.computed, job)

    def computed(self, job):
        if self.computing is job:
            self.computing = None
            if not job.is_over:
                job.header.worker.CopyFrom(self.report(job.socket.rank))
                job.socket.sending += 1
                self.server.send_chunk(job)
            self.compute_next()


class Server:
    def __init__(self, world, data, workers=1, compute_seconds=0.1, read_seconds=0.0, link=None, room=64):
        self.world = world
        self.data = data
        self.address = f"10.0.0.{len(world.servers)}:1"
        self.compute_seconds = compute_seconds
        self.read_seconds = read_seconds
        self.link = link or Link()
        self.room = room
        self.slowdown = 10
        self.activity = 0
        self.fault = None
        self.workers = [Worker(self, index) for index in range(workers)]
        self.instance = f"{self.address} at first"
        self._sockets = []
        self._on_thaw = []
        self._full_speed = self.link.bytes_per_second
        world.servers[self.address] = self

    @property
    def batches_per_second(self):
        return min(len(self.workers) / self.compute_seconds, self._full_speed / self.data.batch_bytes)

    def set_fault(self, fault):
        """One of FAULTS, or None to recover."""
        restarts = {"dead", "foreign", "starting"} & {fault, self.fault}
        self.fault = fault
        self.link.bytes_per_second = self._full_speed
        if fault == "thin":
            self.link.bytes_per_second = min(self._full_speed, self.data.batch_bytes / 5)
        if restarts:
            self._restart()
        thawed, self._on_thaw = self._on_thaw, []
        for function, arguments in thawed:
            self.later(0, function, *arguments)

    def later(self, seconds, function, *arguments):
        self.world.after(seconds, self._unless_frozen, function, arguments)

    def connect(self, rank):
        if self.fault == "dead":
            return None
        socket = Socket(rank, self.world.rng.choice(self.workers))
        self._sockets.append(socket)
        return socket

    def describe(self, socket, answer):
        def reply():
            behind_data = min(BUFFERED_BYTES, socket.sending * self.data.batch_bytes)
            slowest = min(self.link.bytes_per_second, socket.rank.link.bytes_per_second)
            self.world.after(self.link.delay + behind_data / slowest, answer, self._description(socket))

        self.later(self.link.delay, reply)

    def get_batch(self, job):
        self.later(self.link.delay, self._admit, job)

    def cancel(self, job):
        worker = job.socket.worker
        self._end(job)
        # A worker looks for a cancellation between records, so a slow record keeps it.
        if worker.computing is job and not self.data.extra_seconds(job.attempt.request.address):
            worker.computing = None
            self.later(0, worker.compute_next)

    def send_chunk(self, job):
        if job.is_over:
            job.socket.sending -= 1
            return
        rank = job.socket.rank
        size = self.data.batch_bytes - job.sent_bytes
        # On a fast link the chunks would only cost events.
        if size / min(self.link.bytes_per_second, rank.link.bytes_per_second) > 0.05:
            size = min(size, CHUNK_BYTES)
        job.sent_bytes += size
        sent_at = max(self.link.carry(self.world.now, size), rank.link.carry(self.world.now, size))
        self.later(sent_at - self.world.now, self._chunk_sent, job)

    def _chunk_sent(self, job):
        if job.is_over or job.sent_bytes < self.data.batch_bytes:
            if not job.is_over:
                self.world.after(self.link.delay, job.socket.rank.received, job.attempt, job.sent_bytes)
            self.send_chunk(job)
            return
        job.socket.sending -= 1
        # The batch says for what address it was made, and from what data.
        batch = job.attempt.request.address.offset, self._signature()
        self._answer(job, Delivery(job.header, self.data.batch_bytes, batch))

    def _unless_frozen(self, function, arguments):
        if self.fault == "frozen":
            self._on_thaw.append((function, arguments))
        else:
            function(*arguments)

    def _signature(self):
        return "other" if self.fault == "foreign" else SIGNATURE

    def _description(self, socket):
        if not socket.is_open:
            return CallFailure(Cause.DISCONNECTED, "connection reset")
        worker = socket.worker.report(socket.rank)
        if self.fault == "starting":
            return pb.Description(
                worker=worker, starting=pb.Progress(task="indexing", activity=self.activity)
            )
        identity = json.dumps({"fingerprint": self._signature()})
        return pb.Description(worker=worker, signature=self._signature(), identity_json=identity)

    def _admit(self, job):
        worker = job.socket.worker
        if job.is_over:
            return
        if not job.socket.is_open:
            self._answer(job, CallFailure(Cause.DISCONNECTED, "connection reset"))
        elif self.fault == "breaking":
            self._answer(job, CallFailure(Cause.DISCONNECTED, "a batch arrived damaged"))
        elif self.fault == "full":
            self._answer(job, CallFailure(Cause.FULL))
        elif self.fault == "refusing":
            self._answer(job, CallFailure(Cause.REFUSED, "no such file"))
        elif self.fault == "unavailable":
            self._answer(job, CallFailure(Cause.UNAVAILABLE, "the disk is away"))
        elif job.attempt.request.address.offset == self.data.bad_offset:
            self._answer(job, CallFailure(Cause.REFUSED, "record 7 is bad"))
        elif len(worker.jobs) >= self.room and any(j.socket.rank is job.socket.rank for j in worker.jobs):
            self._answer(job, CallFailure(Cause.FULL))
        else:
            job.arrived_at = self.world.now
            worker.jobs[job] = None
            if self.fault != "hanging":
                self.later(self.read_seconds, worker.enqueue, job)

    def _answer(self, job, outcome):
        self._end(job)
        self.world.after(self.link.delay, job.socket.rank.ended, job.attempt, outcome)

    def _end(self, job):
        job.is_over = True
        job.socket.worker.jobs.pop(job, None)

    def _restart(self):
        for socket in self._sockets:
            socket.is_open = False
        self._sockets = []
        for worker in self.workers:
            for job in list(worker.jobs):
                self._answer(job, CallFailure(Cause.BROKE_MIDWAY, "connection reset"))
        self.workers = [Worker(self, index) for index in range(len(self.workers))]
        self.instance = f"{self.address} at {self.world.now}"

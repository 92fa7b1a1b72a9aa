"""Works out what limits this server's throughput, from its own measurements."""

from collections.abc import Mapping
from typing import NamedTuple

from batchserver.telemetry.state import ServerState
from batchserver.telemetry.totals import WINDOW_SECONDS

_SATURATED = 0.85
_QUEUED_PER_WORKER = 2
_ADVICE = {
    "starting": "It serves once the index is built and every worker has opened its pipelines.",
    "restarting": "No worker is ready. The log says why they ended.",
    "draining": "It is finishing its requests before it stops.",
    "idle": "No client is requesting batches.",
    "stalled": (
        f"No batch has been finished in {WINDOW_SECONDS} s, though some were requested: storage or a "
        "pipeline is slow, or a trainer has stopped reading."
    ),
    "pipeline": (
        "The workers are always in the pipeline, but use little CPU. Either it waits for something, "
        "and more --workers will help, or other processes have the cores."
    ),
    "CPU": "The workers are fully busy. If trainers wait, add cores, servers or a dataset cache.",
    "storage": (
        "Requests spend most of their time reading. If trainers wait, try `order: block`, a dataset "
        "cache or faster storage."
    ),
    "network": (
        "Requests spend most of their time being sent. If trainers wait, try float_dtype=torch.bfloat16 "
        "or more servers."
    ),
    "memory": "Requests wait for memory while workers have time to spare. Raise server.memory.",
    "queue": (
        "Requests queue though the workers are not always busy: they come in bursts or to few workers, "
        "or other processes have the cores. If trainers wait, add cores or servers."
    ),
    "trainers": "The workers have time to spare: the trainers set the pace.",
}


class Bottleneck(NamedTuple):
    name: str
    advice: str


def bottleneck(state: ServerState, stages: Mapping[str, float], cores: float, refused: float) -> Bottleneck:
    """Name the bottleneck, with advice.

    The arguments are rates per second: `stages` of the time spent in each stage, `cores` of CPU time, and
    `refused` of requests that a full worker refused.
    """
    if state.phase == "impaired":
        return Bottleneck(state.phase, state.impairment or "")
    name = _limit(state, stages, cores, refused) if state.phase == "serving" else state.phase
    return Bottleneck(name, _ADVICE[name])


def _limit(state: ServerState, stages: Mapping[str, float], cores: float, refused: float) -> str:
    if not any(stages.values()):
        return "stalled" if state.gauges.admitted else "idle"
    computing = stages["sample"] + stages["collate"]
    all_busy = _SATURATED * state.ready_workers
    if computing >= all_busy and cores < computing / 2:
        return "pipeline"
    if max(computing, cores) >= all_busy:
        return "CPU"
    if stages["read"] >= max(_SATURATED, computing, stages["send"]):
        return "storage"
    if stages["send"] >= max(_SATURATED, computing):
        return "network"
    if refused or state.gauges.waiting:
        return "memory"
    if stages["queue"] >= _QUEUED_PER_WORKER * state.ready_workers:
        return "queue"
    return "trainers"

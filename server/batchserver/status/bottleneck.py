"""What limits this server, as far as it can tell by itself."""

from collections.abc import Mapping

from batchserver.telemetry.state import State
from batchserver.telemetry.totals import WINDOW_SECONDS

_SATURATED = 0.85
_QUEUED_PER_WORKER = 2
_PHASES = {
    "starting": "It serves once the index is built and every worker has opened its pipelines.",
    "restarting": "No worker is ready. The log says why they ended.",
    "draining": "It is finishing its requests before it stops.",
}


def bottleneck(state: State, stages: Mapping[str, float], cores: float, refused: float) -> tuple[str, str]:
    """A word and advice. All figures are per second; `refused` counts requests that found no room."""
    if state.phase != "serving":
        return state.phase, _PHASES[state.phase]
    if not any(stages.values()):
        if state.gauge("admitted"):
            return "stalled", (
                f"No batch has been finished in {WINDOW_SECONDS} s, though some are asked for: storage or a "
                "pipeline is slow, or a trainer has stopped reading."
            )
        return "idle", "Nobody is asking for batches."
    computing, enough = stages["sample"] + stages["collate"], _SATURATED * state.ready_workers
    if computing >= enough and cores < computing / 2:
        return "pipeline", (
            "The workers are always in the pipeline, yet mostly off the CPU. Either it waits for something, "
            "and more --workers will help, or other processes have the cores."
        )
    if max(computing, cores) >= enough:
        return "CPU", "The workers are fully busy. If trainers wait, add cores, servers or a dataset cache."
    if stages["read"] >= max(_SATURATED, computing, stages["send"]):
        return "storage", (
            "Requests spend most of their time reading. If trainers wait, try `order: block`, a dataset "
            "cache or faster storage."
        )
    if stages["send"] >= max(_SATURATED, computing):
        return "network", (
            "Requests spend most of their time being sent. If trainers wait, try float_dtype=torch.bfloat16 "
            "or more servers."
        )
    if refused or state.gauge("waiting"):
        return "memory", "Requests wait for memory while workers have time to spare. Raise server.memory."
    if stages["queue"] >= _QUEUED_PER_WORKER * state.ready_workers:
        return "queue", (
            "Requests queue though the workers are not always busy: they come in bursts or to few workers, "
            "or other processes have the cores. If trainers wait, add cores or servers."
        )
    return "trainers", "The workers have time to spare: the trainers set the pace."

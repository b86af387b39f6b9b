"""What a dry run expects a study to take."""

from poolbench.results.outcome import Record

Range = tuple[float, float]
"""The least and the most. They are equal if the recipe leaves nothing open."""


class Estimate(Record):
    seconds: Range
    workers: int
    memory: int | None
    """Bytes, over all processes. None where the system does not say."""
    gpu_memory: int | None
    """Bytes on each GPU."""
    disk: Range
    """Bytes of trials, checkpoints, the report and features."""
    decoded: int
    """Bytes of decoded data, which are in the cache by now."""
    open_ends: list[str]
    """What makes the ranges."""
    notes: list[str]

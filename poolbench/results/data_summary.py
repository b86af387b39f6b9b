"""What was read from a dataset, and how it was split."""

from poolbench.results.outcome import Record


class GroupSummary(Record):
    source: str
    """What marks the images of one subject."""
    digest: str
    """Of which images belong together."""
    total: int
    counts: dict[str, int]
    """The number of groups in train, validation and test."""
    leaked_groups: dict[str, int]
    """For the validation and test sets that the dataset came with: how many groups are in an earlier part as well."""
    leaked_images: dict[str, int]
    """How many images of that part those groups hold."""


class DataSummary(Record):
    counts: dict[str, list[int]]
    """The images of each class in train, validation and test, in the first seed and fold."""
    groups: GroupSummary | None = None
    subfolders: int = 0
    """Without groups: the number of folders that hold the images, if they are so many that each may be a subject."""
    shape: tuple[int, int, int]
    """H×W×C, before an architecture with an input size of its own resizes the images."""
    deep: bool
    """The pixels are kept as float32, not in 8 bits."""
    pixel_range: tuple[float, float]
    """The values that are black and white."""
    extremes: tuple[float, float]
    """The least and the greatest pixel, after resizing and clipping."""

    @property
    def sizes(self) -> dict[str, int]:
        return {part: sum(counts) for part, counts in self.counts.items()}

"""The model of `report.json`."""

import gzip
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from poolbench.errors import InputError
from poolbench.files import digest
from poolbench.results.data_summary import DataSummary
from poolbench.results.estimate import Estimate
from poolbench.results.metrics import MetricName
from poolbench.results.outcome import Record, Result
from poolbench.results.predictions import FILE_NAME, Predictions, read_predictions

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 1
"""Of stores."""
REPORT_FORMAT = 2

Role = Literal["candidate", "baseline"]
Verdict = Literal["better", "worse", "equivalent", "inconclusive", "failed", "nothing-learned"]
StopReason = Literal["decided", "answered", "test-data", "no-verdict", "max_seeds", "minutes", "unfinished"]


class Environment(Record):
    poolbench: str
    torch: str
    python: str
    plugins: dict[str, str]
    """The version of each package in use, and a digest of each local file."""
    device: str
    hardware: str


class OperatorRecord(Record):
    label: str
    operator: str
    params: dict[str, Any]
    role: Role
    sweep: str | None = None
    """Shared by the variants of one swept entry."""
    cost: float | None = None
    """Time alone at the swapped sites, forward and backward, as a ratio to torch's max pooling."""
    cost_spread: float | None = None
    """How far the timings differed, as a share of the figure. Above 0.1, the figure and its spread are null."""
    latency: float | None = None
    """The whole network's seconds for one image, with ordinary PyTorch in float32, on one core or one GPU."""
    latency_spread: float | None = None
    multiply_adds: int | None = None
    """In the whole network's convolutions and matrix products, for one image."""
    fast_paths: dict[str, str | None] = {}
    """For each fast path: null if it served in any of the operator's trials, or else why it did not."""
    learning_rate: float | None = None
    """Where `tune` chose it. With k folds each trial has its own choice, and this and `params` are the commonest."""
    seeds: int | None = None
    """With `seeds: auto`: how many of the report's seeds it was given, counting from the first."""


class PoolRecord(Record):
    """A pool of the network as its author wrote it."""

    name: str
    kind: str
    windows: str
    where: str
    """The module, or the line of code."""
    downsamples: bool
    obstacle: str | None = None
    """Why it cannot be swapped."""


class SettingRecord(Record):
    name: str
    config: dict[str, Any]
    data: str
    """A digest of the dataset's content."""
    classes: list[str]
    sizes: dict[str, int]
    """The numbers of train, validation and test images, in the first seed and fold."""
    data_summary: DataSummary | None = None
    """Null in reports of format 1."""
    folds: int | None = None
    sites: list[str] = []
    """The swapped sites."""
    pools: list[PoolRecord] = []
    """All that the network has, swapped or not."""
    operators: list[OperatorRecord]


class TrialRecord(Result):
    setting: str
    operator: str
    label: str
    params: dict[str, Any]
    seed: int
    fold: int | None = None
    weights: str | None = None
    """The file of trained weights within the store, where they were kept."""
    learning_rate: float | None = None


class TuningRecord(TrialRecord):
    """A trial that served only to choose an entry. It keeps its validation metrics, and no test result."""

    entry: str
    """The label of the entry that it helped to choose."""


class Standing(Record):
    setting: str
    label: str
    operator: str
    role: Role
    mean: float | None
    std: float | None
    n: int
    """Trials that finished well."""
    failed: int
    """Trials that failed or diverged."""
    missing: int
    """Trials that did not run."""
    entry: bool
    """False for the variants of a sweep that validation data did not choose."""
    cost: float | None = None
    learning_rate: float | None = None
    """The rate that it trained with. With k folds and `tune`, the commonest."""
    learned: bool = True
    """False if it gets no verdict because its networks learned nothing."""


class Comparison(Record):
    setting: str
    candidate: str
    baseline: str
    metric: MetricName
    difference: float | None
    """The candidate's mean less the baseline's, over the seeds that were compared."""
    interval: tuple[float, float] | None
    """Adjusted as `p_adjusted` is, so that the verdict can be read from it. Null where there is no test."""
    p: float | None
    """Of the plain t test, which allows for neither the test images, the family nor repeated looks."""
    p_adjusted: float | None
    """Allows for all three. The verdict is better or worse exactly when this is below 0.05."""
    verdict: Verdict
    test: Literal["paired", "welch", "nadeau-bengio", "none"]
    effect_size: float | None = None
    """Cohen's d: of the differences when paired, else on the pooled deviation."""
    seeds_needed: int | None = None
    """For a verdict that `seeds: auto` left open: about how many seeds in all would give an 80% chance of another."""
    note: str | None = None
    """Why there is no test."""
    seeds: int | None = None
    """How many seeds of each were compared; the smaller number, if they differ."""
    needs_test_data: bool = False
    """The verdict is inconclusive, and more seeds are unlikely to change that."""
    outmatched: bool = False
    """The candidate is not better, and a lead of more than the margin is implausible."""


class Rank(Record):
    """An operator's record over settings. Each setting counts once, however many seeds it has."""

    label: str
    mean_rank: float
    settings: int
    against: dict[str, tuple[int, int, int]]
    """Wins, ties and losses against each baseline, by verdict."""


@dataclass
class Attachments:
    """What belongs to a report and is kept out of `report.json`. It takes no part in equality."""

    read_predictions: Callable[[], dict[int, Predictions]] = field(default=dict, compare=False)


class Report(Record):
    format: Literal[1, 2] = 2
    answer: str = ""
    """The finding, in one or two sentences."""
    recipe: dict[str, Any]
    """As resolved, with every default filled in."""
    environment: Environment
    metric: MetricName
    margin: float = Field(ge=0)
    seeds: list[int]
    partial: bool = False
    """The run stopped before every trial had run."""
    stopped: StopReason | None = None
    """What ended a study with `seeds: auto`. Null for a count or a list of seeds, which is one planned look."""
    notes: list[str] = []
    citations: dict[str, str] = {}
    """By name: each operator's source, as BibTeX or as a line of text."""
    settings: list[SettingRecord]
    trials: list[TrialRecord]
    """Those that are tested."""
    tuning: list[TuningRecord] = []
    leaderboard: list[Standing] = []
    comparisons: list[Comparison] = []
    ranks: list[Rank] = []
    estimate: SkipJsonSchema[Estimate | None] = Field(default=None, exclude=True)
    """Only in a dry run's report, which is never written."""
    _attachments: Attachments = PrivateAttr(default_factory=Attachments)

    @model_validator(mode="after")
    def _trials_are_planned(self) -> Self:
        planned = {(setting.name, operator.label) for setting in self.settings for operator in setting.operators}
        seen = set()
        for trial in self.trials:
            key = (trial.setting, trial.label, trial.seed, trial.fold)
            if key in seen or key[:2] not in planned:
                raise ValueError(f"the trial {key} is repeated, or is of no listed setting and operator")
            seen.add(key)
        sides: dict[str, int] = {}
        for trial in (trial for trial in self.trials if trial.confusion):
            side = sides.setdefault(trial.setting, len(trial.confusion))
            if {len(trial.confusion), *map(len, trial.confusion)} != {side}:
                raise ValueError(f"a confusion matrix of {trial.label} is not {side}×{side}")
        if stray := {(trial.setting, trial.entry) for trial in self.tuning} - planned:
            raise ValueError(f"a tuning trial is for {min(stray)}, which is no listed setting and operator")
        return self

    def predictions(self) -> dict[int, Predictions]:
        """What each trial that finished well made of each test image, by the trial's place in `trials`."""
        return self._attachments.read_predictions()

    def attach_predictions(self, read: Callable[[], dict[int, Predictions]]) -> Self:
        self._attachments = Attachments(read)
        return self

    def to_frame(self, table: str = "leaderboard") -> "DataFrame":
        """`leaderboard`, `comparisons`, `trials` or `predictions`, as a pandas DataFrame."""
        from poolbench.render.notebook import frame

        return frame(self, table)

    def __repr__(self) -> str:
        from poolbench.render.notebook import short_text

        return short_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from poolbench.render.notebook import inline_html

        return inline_html(self)

    def trials_digest(self) -> str:
        """Ties a file of predictions to the report that it was written with."""
        return digest([[trial.setting, trial.label, trial.seed, trial.fold, trial.confusion] for trial in self.trials])

    @property
    def name(self) -> str:
        return str(self.recipe.get("name", "study"))

    @property
    def ok(self) -> bool:
        """Every planned trial finished well."""
        return not self.partial and not self.faulty

    @property
    def faulty(self) -> list[TrialRecord]:
        """The trials that went wrong. One that diverged during tuning has only shown that its variant is a bad one."""
        tested = [trial for trial in self.trials if trial.status != "ok"]
        return [*tested, *(trial for trial in self.tuning if trial.status == "failed")]


def report_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"pool": {"size": 2}}` → `{"pool.size": 2}`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def check_format(found: object, what: object, newest: int = FORMAT) -> None:
    if isinstance(found, int) and found > newest:
        raise InputError(f"{what} has format {found}, and this poolbench reads format {newest}: upgrade poolbench")


def load_report(path: str | Path) -> Report:
    """Read a `report.json`, given the file or its folder. A file whose name ends in `.gz` is decompressed."""
    file = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
    try:
        content = file.read_bytes()
        values = json.loads(gzip.decompress(content) if file.suffix == ".gz" else content)
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{file} is not a poolbench report, or is cut off: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    check_format(values.get("format") if isinstance(values, dict) else None, file, REPORT_FORMAT)
    try:
        report = Report.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{file} is not a poolbench report: {place}: {first['msg']}") from error
    beside = file.absolute().with_name(FILE_NAME)
    return report.attach_predictions(partial(read_predictions, beside, report.trials_digest))

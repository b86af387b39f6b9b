"""The schema of a recipe, but for the parts that plugins declare."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from poolbench.datasets.splits import Split
from poolbench.plugin import Architecture, Dataset, PretrainedArchitecture
from poolbench.plugin.component import Section
from poolbench.recipe.document import MAX_TRIALS, USUAL_SEEDS
from poolbench.results.metrics import MetricName

DEFAULT_TUNING_SEEDS = 2

Side = Annotated[int | None, Field(ge=1, le=4096)]


class Pool(Section):
    """Which sites take the operator, and their windows. What is left out comes from the architecture."""

    size: Side = None
    """A window's height and width."""
    stride: Side = None
    """By default, `size`."""
    padding: int | None = Field(default=None, ge=0)
    """At most half of `size`. Padding is never a value."""
    ceil_mode: bool | None = None
    """Keep a last window that overhangs the map."""
    output_size: Side = None
    """Windows as in adaptive pooling; 1 is global pooling."""
    sites: str | tuple[str, ...] = "all"
    """`all`, `last`, `head`, or names. With `output_size` and no `size`, the default is `last`."""

    @model_validator(mode="before")
    @classmethod
    def _default_sites(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("output_size") and not given.get("size"):
            return {"sites": "last", **given}
        return given


class Augment(Section):
    """Random changes to each training image."""

    flip: bool = False
    """Mirror left and right, half of the time."""
    crop: int = Field(default=0, ge=0, le=256)
    """Pad by this many black pixels, then crop back at a random place."""
    rotate: float = Field(default=0, ge=0, le=180)
    """Rotate by up to this many degrees, filling with the nearest pixel."""
    shift: float = Field(default=0, ge=0, le=1)
    """Shift by up to this share of each side, filling with the nearest pixel."""


class L2(Section):
    """A penalty of `weight`·Σw² on one layer's weights."""

    layer: str
    """The layer's name, such as `dense1`."""
    weight: float = Field(default=0.01, ge=0)
    """As in Keras."""


class Training(Section):
    """How each trial is trained."""

    epochs: int = Field(default=10, ge=1, le=100_000)
    """The most passes over the training set."""
    batch_size: int = Field(default=16, ge=1)
    """Images a step."""
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop"] = "adam"
    """With torch's defaults."""
    learning_rate: float = Field(default=0.001, gt=0)
    """At the start, or at the peak of `one-cycle`."""
    backbone_learning_rate: float | None = Field(default=None, gt=0)
    """For the layers before the head. By default a tenth of `learning_rate` if they are pretrained, else the same."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """For `sgd`."""
    nesterov: bool = False
    """For `sgd`: Nesterov's momentum."""
    weight_decay: float = Field(default=0, ge=0)
    """On all weights but the operator's own."""
    l2: L2 | None = None
    """A penalty on one layer."""
    schedule: Literal["constant", "plateau", "cosine", "one-cycle"] = "constant"
    """How the rate changes by epoch. `one-cycle` goes by step: up from 0 for a fifth of the training, then down."""
    plateau_patience: int = Field(default=2, ge=1)
    """`plateau` cuts the rate after this many epochs without a new best."""
    plateau_factor: float = Field(default=0.5, gt=0, lt=1)
    """What `plateau` multiplies the rate by."""
    early_stopping: int | None = Field(default=None, ge=1)
    """Stop after this many epochs without a new best."""
    monitor: Literal["accuracy", "loss"] = "accuracy"
    """The validation figure that defines the best epoch. Equal accuracies are decided by loss."""
    restore_best: bool = True
    """Test the best epoch's weights, not the last. Without validation data the last are tested."""
    class_weights: Literal["none", "balanced"] | dict[str, PositiveFloat] = "none"
    """Weigh the training loss: `balanced` by each trial's own training labels, or by class name."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of each training target that is spread evenly over the classes. Reported losses are unsmoothed."""
    precision: Literal["float32", "mixed", "float64"] = "float32"
    """`mixed` computes in bfloat16 and keeps float32 weights."""

    @field_validator("class_weights", mode="before")
    @classmethod
    def _switch(cls, given: Any) -> Any:
        return ("balanced" if given else "none") if isinstance(given, bool) else given

    def backbone_share(self, is_pretrained: bool) -> float:
        """The backbone's learning rate, as a share of `learning_rate`."""
        if self.backbone_learning_rate:
            return self.backbone_learning_rate / self.learning_rate
        return 0.1 if is_pretrained else 1


class Evaluation(Section):
    """Metrics that need a choice or an extra pass."""

    positive_class: str | None = None
    """The class for `positive_precision`, `positive_recall` and `positive_f1`."""
    noise: float | None = Field(default=None, gt=0)
    """Adds `noisy_accuracy`: under Gaussian noise of this deviation, on pixels in 0…1."""
    shift: int | None = Field(default=None, ge=1, le=256)
    """Adds `shift_consistency`: the share of predictions unchanged by a shift of up to this many pixels."""


class Setting(Section):
    """Everything but the operator and the seed."""

    dataset: Dataset
    """A name, or `{name: …, parameter: …}`."""
    architecture: Architecture
    """A name, or `{name: …, parameter: …}`."""
    pool: Pool = Pool()
    split: Split = Split()
    validation: float = Field(default=0.1, ge=0, lt=1)
    """The share held out of the training set, unless the dataset has a validation set; 0 for none."""
    normalize: Literal["unit", "symmetric", "channel"] = "unit"
    """Pixels in 0…1, in −1…1, or standardised by each channel's training mean and deviation."""
    augment: Augment = Augment()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()

    @model_validator(mode="after")
    def _has_validation_data(self) -> Self:
        if not self.validation and (self.training.early_stopping or self.training.schedule == "plateau"):
            raise ValueError("early stopping and the plateau schedule need validation data: set validation above 0")
        return self

    @model_validator(mode="after")
    def _normalises_once(self) -> Self:
        architecture = self.architecture
        if isinstance(architecture, PretrainedArchitecture) and architecture.mean and self.normalize != "unit":
            raise ValueError(
                f"{architecture.name} normalises the images itself, with its mean and std: leave out normalize, or"
                " give it mean: [] and std: []"
            )
        return self

    @model_validator(mode="after")
    def _has_backbone(self) -> Self:
        if self.training.backbone_learning_rate and not self.architecture.needs_recording:
            raise ValueError(
                f"backbone_learning_rate needs pretrained weights, or one of the architectures torchvision, timm and"
                f" module: leave it out for {self.architecture.name}"
            )
        return self


class Execution(Section):
    """How the work is carried out. None of this changes a result beyond rounding."""

    compile: Literal["auto"] | bool = "auto"
    """Use `torch.compile`; `auto` does on a GPU, where the training is long enough to repay it."""
    capture: bool = True
    """On a GPU, replay each training step as a CUDA graph."""
    cohort_size: int | None = Field(default=None, ge=1)
    """The most trials trained together; by default chosen from the network's size."""
    timeout: float = Field(default=900, gt=0)
    """Seconds without a finished step after which a trial counts as hung."""
    checkpoint_seconds: float = Field(default=30, ge=0)
    """Checkpoint at an epoch's end if the next epoch would end later than this after the last checkpoint."""
    keep_weights: bool = False
    """Keep each trial's trained weights in the store."""


class Stopping(Section):
    """When `seeds: auto` stops. A count or a list of seeds ignores this."""

    max_seeds: int = Field(default=30, ge=1, le=1000)
    """The most seeds that any operator gets."""
    minutes: float | None = Field(default=None, gt=0)
    """Add no seeds after this much training, over all runs of the study. Tuning and the first round always finish."""
    when: Literal["decided", "answered"] = "decided"
    """`answered` also drops a candidate once it cannot beat every baseline."""


class Tune(Section):
    """A search that every operator gets, on validation data. `tune: auto` is short for `learning_rate: auto`."""

    learning_rate: Literal["auto"] | tuple[PositiveFloat, ...] = "auto"
    """With `tune`: the rates to try. `auto` searches outward from `training.learning_rate`."""
    baselines: bool | None = None
    """Also tune K and T of the baselines `avg-topk` and `t-max-avg`. By default, only if the rates are `auto`."""
    seeds: int = Field(default=DEFAULT_TUNING_SEEDS, ge=1, le=100)
    """How many seeds each variant trains on. With k folds, each fold of each seed chooses for itself."""

    @field_validator("learning_rate", mode="before")
    @classmethod
    def _rates(cls, given: Any) -> Any:
        if given == "auto":
            return given
        rates = given if isinstance(given, list | tuple) else [given]
        if not rates or not all(type(rate) in (int, float) and 0 < rate < math.inf for rate in rates):
            raise ValueError("give auto, or a list of rates above 0, such as [0.0003, 0.001, 0.003]")
        if len(set(rates)) < len(rates):
            raise ValueError("a rate is repeated: list each once")
        return rates

    @property
    def covers_baselines(self) -> bool:
        return self.learning_rate == "auto" if self.baselines is None else self.baselines


class Study(Section):
    """What holds for the whole recipe and is never swept."""

    name: str
    """By default, the file's name."""
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] | Literal["auto"] = "auto"
    """`auto` adds seeds until the comparisons are decided. A count or a list is one planned look."""
    stopping: Stopping = Stopping()
    tune: Tune | None = None
    metric: MetricName = "accuracy"
    """What ranks the leaderboard and is compared."""
    margin: float = Field(default=0.005, ge=0)
    """A difference smaller than this, in the metric's units, does not matter."""
    plugins: tuple[Path, ...] = ()
    """Local plugin files."""
    display_names: dict[str, Annotated[str, Field(min_length=1)]] = Field(default={})
    """What tables and figures call a dataset, an architecture, an operator or a setting, as in `{npz: CIFAR-10}`."""
    execution: Execution = Execution()

    @property
    def expected_seeds(self) -> tuple[int, ...]:
        """The seeds that are planned; for `auto`, a usual number of them, by which to judge the study's size."""
        return tuple(range(USUAL_SEEDS)) if self.seeds == "auto" else self.seeds

    @field_validator("seeds", mode="before")
    @classmethod
    def _count(cls, given: Any) -> Any:
        if given == "auto" or (given and isinstance(given, list | tuple)):
            return given
        if isinstance(given, bool) or not str(given).isdigit() or not 1 <= int(given) <= MAX_TRIALS:
            raise ValueError("give auto, a count of at least 1, or a list of seeds")
        return range(int(given))

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...] | Literal["auto"]) -> tuple[int, ...] | Literal["auto"]:
        seen: set[int] = set()
        for seed in () if seeds == "auto" else seeds:
            if seed in seen:
                raise ValueError(f"the seed {seed} is repeated, and would count one result twice: list each once")
            seen.add(seed)
        return seeds

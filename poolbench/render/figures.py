"""A setting's figures."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from poolbench.analysis.samples import Results
from poolbench.render.blocks import printable
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import Comparison, Standing

_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,  # names are text, whatever dollar signs they hold
    "svg.fonttype": "none",
    "svg.hashsalt": "poolbench",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "legend.frameon": False,
}
_PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_VERDICTS = {"better": "#00785a", "worse": "#c2410c", "equivalent": "#0072B2"}
_UNDECIDED = "#666666"
_WIDTH = 7.2
_MOST_ROWS = 40
_MOST_SWEEPS = 4
_MOST_POINTS = 100
_MOST_NAMED_CLASSES = 12


class Drawing(NamedTuple):
    name: str
    caption: str
    content: bytes


@dataclass
class Figures:
    results: Sequence[Results]
    standings: Sequence[Standing]
    comparisons: Sequence[Comparison]
    metric: MetricName
    tuning: Sequence[Results]

    def __post_init__(self) -> None:
        self._shown = METRICS[self.metric]
        self._by_label = {each.operator.label: each for each in self.results if each.sound}
        entries = [each for each in self.standings if each.entry and each.n]
        self._entries = {each.label for each in entries}
        leading = sorted(entries, key=lambda each: each.role != "baseline" and each is not entries[0])[: len(_PALETTE)]
        self.featured = [self._by_label[each.label] for each in entries if each in leading]
        """The entries that get a curve and a picture: the leader, the baselines, then the best of the rest."""

    def draw(self, kind: Literal["svg", "pdf"]) -> list[Drawing]:
        drawings = []
        with rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for name, caption, figure in self._figures() if self.featured else []:
                file = io.BytesIO()
                figure.savefig(file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
                drawings.append(Drawing(name, caption, file.getvalue()))
        return drawings

    def _figures(self) -> Iterator[tuple[str, str, Figure]]:
        pairs = [pair for pair in self.comparisons if {pair.candidate, pair.baseline} <= self._entries]
        if pairs:
            cut = f" The first {_MOST_ROWS} of {len(pairs)}." * (len(pairs) > _MOST_ROWS)
            caption = f"Each entry's difference from each baseline, with its interval and a dot for each seed.{cut}"
            yield "differences", caption, self._differences(pairs[:_MOST_ROWS])
        tried = [each for each in self.tuning if each.sound and each.operator.sweep in self._by_label]
        if len({each.learning_rate for each in tried}) > 1:
            caption = (
                "Tuning: each entry's best variant at each learning rate, on validation data. A ring marks its rate."
            )
            yield "rates", caption, self._rates(tried)
        for number, (name, variants) in enumerate(list(self._sweeps(tried).items())[:_MOST_SWEEPS], 1):
            yield f"sweep-{number}", *self._sweep(name, variants)
        if all(trial.history for each in self.featured for trial in each.sound):
            yield (
                "curves",
                "Training curves: the mean over seeds, with a band of one standard deviation.",
                self._curves(),
            )
        if all(trial.confusion for each in self.featured for trial in each.sound):
            yield "roc", "ROC curves on the test set, averaged over seeds and, beyond two, over classes.", self._roc()
            caption = "Confusion matrices over all seeds: the percentage of each true class (rows) given each label."
            yield "confusion", caption, self._confusion()
        if costed := [each for each in self.standings if each.entry and each.n and each.cost]:
            yield (
                "cost",
                "Result against the operator's own time, forward and backward.",
                self._cost(costed[:_MOST_ROWS]),
            )

    def _differences(self, pairs: Sequence[Comparison]) -> Figure:
        figure, (axes,) = _figure(0.7 + 0.3 * len(pairs))
        for row, pair in enumerate(pairs):
            ours, theirs = (self._by_label[label].sample(self.metric) for label in (pair.candidate, pair.baseline))
            seeds = [(value - theirs[key]) * self._shown.scale for key, value in ours.items() if key in theirs]
            seeds, colour = seeds[:_MOST_POINTS], _VERDICTS.get(pair.verdict, _UNDECIDED)
            axes.plot(seeds, [row + 0.25] * len(seeds), ".", color=colour, alpha=0.45)
            if pair.interval:
                axes.plot(np.multiply(pair.interval, self._shown.scale), [row, row], color=colour, linewidth=2)
            axes.plot((pair.difference or 0) * self._shown.scale, row, "D", color=colour)
            axes.text(1.01, row, pair.verdict, color=colour, va="center", transform=axes.get_yaxis_transform())
        axes.axvline(0, color="black", linewidth=0.6)
        axes.set_yticks(range(len(pairs)), [f"{_short(pair.candidate)} − {_short(pair.baseline)}" for pair in pairs])
        axes.set(
            ylim=(len(pairs) - 0.4, -0.6),
            xlabel=f"difference in {self._shown.title}{', points' * self._shown.fraction}",
        )
        return figure

    def _rates(self, tried: Sequence[Results]) -> Figure:
        figure, (axes,) = _figure(2.8)
        lines, best = [], max if self._shown.sign > 0 else min
        for entry, colour in self._coloured():
            scores = defaultdict(list)
            for each in (each for each in tried if each.operator.sweep == entry.operator.label):
                scores[each.learning_rate or 0].append((each.mean(self.metric) or 0) * self._shown.scale)
            rates = sorted(scores)
            lines += axes.plot(rates, [best(scores[rate]) for rate in rates], marker=".", color=colour)
            if (rate := entry.learning_rate) and rate in scores:
                axes.plot(rate, best(scores[rate]), "o", color=colour, fillstyle="none", markersize=9)
        rates = sorted({each.learning_rate or 0 for each in tried})
        axes.set(xscale="log", xlabel="learning rate", ylabel=f"validation {self._shown.heading}")
        axes.minorticks_off()
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        _legend(figure, lines, [each.operator.label for each in self.featured])
        return figure

    def _sweeps(self, tried: Sequence[Results]) -> dict[str, list[Results]]:
        """The variants of each swept operator. Those that tuning tried are taken at the rate that it chose."""
        at_chosen_rate = [
            each for each in tried if each.learning_rate == self._by_label[each.operator.label].learning_rate
        ]
        sweeps = defaultdict(list)
        for each in at_chosen_rate or self._by_label.values():
            sweeps[self._by_label[each.operator.label].operator.sweep].append(each)
        return {name: variants for name, variants in sweeps.items() if name and len(variants) > 1}

    def _sweep(self, name: str, variants: list[Results]) -> tuple[str, Figure]:
        params = [each.operator.params for each in variants]
        keys = [key for key in params[0] if len({str(own[key]) for own in params}) > 1]
        figure, (axes,) = _figure(2.8)
        heading = "validation " * bool(self.tuning) + self._shown.heading
        samples = [np.array(list(each.sample(self.metric).values())) * self._shown.scale for each in variants]
        across: list[Any] = [own[keys[0]] for own in params]
        axes.set_xlabel(keys[0])
        if len(keys) > 1:
            down = [", ".join(_short(str(own[key])) for key in keys[1:]) for own in params]
            _heat_map(
                axes,
                [_short(str(value)) for value in across],
                down,
                [own.mean() for own in samples],
                self._shown.digits,
            )
            axes.set_ylabel(", ".join(keys[1:]))
            return f"{name}: mean {heading} for each combination.", figure
        numeric = all(type(value) in (int, float) for value in across)
        order = np.argsort(across) if numeric else range(len(across))
        places = [across[index] if numeric else _short(str(across[index])) for index in order]
        means, spreads = [samples[index].mean() for index in order], [_spread(samples[index]) for index in order]
        lines: list[Any] = [axes.errorbar(places, means, spreads, marker="o", capsize=2, color="#333333")]
        others = [
            (each, colour) for each, colour in self._coloured() if each.operator.sweep != name and not self.tuning
        ]
        for each, colour in others:
            level = (each.mean(self.metric) or 0) * self._shown.scale
            lines.append(axes.axhline(level, color=colour, linestyle="--", linewidth=1))
        _legend(figure, lines, [name, *(each.operator.label for each, _ in others)])
        axes.set_ylabel(heading)
        beside = ", beside the other entries' means" * bool(others)
        return f"{name}: the mean and standard deviation at each value{beside}.", figure

    def _curves(self) -> Figure:
        figure, panels = _figure(2.7, columns=2)
        validated = self.featured[0].sound[0].history[0].validation_accuracy is not None
        fields = [("train_loss", "training loss", 1), ("validation_accuracy", "validation accuracy %", 100)]
        if not validated:
            fields[1] = ("train_accuracy", "training accuracy %", 100)
        for axes, (field, title, scale) in zip(panels, fields, strict=True):
            for each, colour in self._coloured():
                histories = [trial.history for trial in each.sound]
                longest = max(map(len, histories))
                epochs = np.unique(np.linspace(1, longest, min(longest, _MOST_POINTS)).round().astype(int))
                values = [
                    np.array([getattr(own[e - 1], field) * scale for own in histories if len(own) >= e]) for e in epochs
                ]
                mean, spread = np.array([own.mean() for own in values]), np.array([_spread(own) for own in values])
                axes.plot(epochs, mean, color=colour, marker="." if longest < 20 else "")
                axes.fill_between(epochs, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
            axes.set(xlabel="epoch", ylabel=title)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        _legend(figure, panels[0].lines, [each.operator.label for each in self.featured])
        return figure

    def _roc(self) -> Figure:
        figure, (axes,) = _figure(2.8)
        setting, labels = self.featured[0].setting, []
        positive = setting.config.get("evaluation", {}).get("positive_class") or setting.classes[-1]
        wanted = [setting.classes.index(positive)] if len(setting.classes) == 2 else range(len(setting.classes))
        for each, colour in self._coloured():
            curves = [roc for trial in each.sound for index in wanted if (roc := trial.classes[index].roc)] or [[0, 1]]
            axes.plot([0, *np.linspace(0, 1, len(curves[0]))], [0, *np.mean(curves, 0)], color=colour)
            labels.append(f"{_short(each.operator.label, 26)}, AUC {each.mean('auc'):.4f}")
        _legend(figure, list(axes.lines), labels)
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linestyle=":")
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
        return figure

    def _confusion(self) -> Figure:
        classes, columns = self.featured[0].setting.classes, min(len(self.featured), 3)
        rows = math.ceil(len(self.featured) / columns)
        figure, panels = _figure(2.5 * rows, rows, columns)
        for number, axes in enumerate(panels):
            axes.set_axis_off()  # ticks are the slowest part of a figure, and plain text does as well here
            if number >= len(self.featured):
                continue
            counts = np.sum([trial.confusion for trial in self.featured[number].sound], 0)
            shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
            axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=10, interpolation="none")
            axes.set_title(_short(self.featured[number].operator.label))
            if len(classes) <= _MOST_NAMED_CLASSES:
                _label_cells(axes, classes, shares, name_rows=number % columns == 0)
        return figure

    def _cost(self, standings: Sequence[Standing]) -> Figure:
        """Names stand in a column, in order of result, so that close points cannot hide each other's."""
        figure, (axes,) = _figure(max(2.6, 0.6 + 0.17 * len(standings)))
        thread = {"arrowstyle": "-", "color": "#cccccc", "linewidth": 0.5, "relpos": (0, 0.5)}
        for row, each in enumerate(sorted(standings, key=lambda each: each.mean or 0)):
            place = (each.cost or 0, (each.mean or 0) * self._shown.scale)
            colour = "#666666" if each.role == "baseline" else _PALETTE[0]
            axes.errorbar(*place, (each.std or 0) * self._shown.scale, marker="o", color=colour, elinewidth=0.6)
            slot = (1.02, (row + 0.5) / len(standings))
            axes.annotate(
                _short(each.label),
                place,
                slot,
                textcoords="axes fraction",
                va="center",
                color=colour,
                arrowprops=thread,
            )
        axes.set(xlabel="time as a ratio to torch's max pooling", ylabel=self._shown.heading)
        axes.set_xlim(0, 1.15 * max(each.cost or 0 for each in standings))
        return figure

    def _coloured(self) -> list[tuple[Results, str]]:
        """An operator keeps its colour from one setting to the next."""
        order = [each for each in self.results if any(each is other for other in self.featured)]
        return [(each, _PALETTE[[other is each for other in order].index(True)]) for each in self.featured]


def _figure(height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _legend(figure: Figure, lines: Sequence[Any], labels: Sequence[str]) -> None:
    figure.legend(list(lines), [f" {_short(label, 40)}" for label in labels], loc="outside right upper")


def _short(text: str, most: int = 32) -> str:
    return printable(text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}")


def _spread(values: Any) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def _heat_map(axes: Axes, across: list[str], down: list[str], values: list[float], digits: int) -> None:
    columns, rows = ({name: index for index, name in enumerate(dict.fromkeys(names))} for names in (across, down))
    grid = np.full((len(rows), len(columns)), np.nan)
    grid[[rows[name] for name in down], [columns[name] for name in across]] = values
    image = axes.imshow(grid, cmap="Blues", aspect="auto", interpolation="none", origin="lower")
    axes.figure.colorbar(image)
    for axis, names in ((axes.xaxis, list(columns)), (axes.yaxis, list(rows))):
        step = math.ceil(len(names) / 12)
        axis.set_ticks(range(0, len(names), step), names[::step])
    if max(grid.shape) <= 10:
        for (row, column), value in np.ndenumerate(grid):
            colour = "white" if value - np.nanmin(grid) > 0.6 * (np.nanmax(grid) - np.nanmin(grid)) else "black"
            axes.text(
                column, row, "" if np.isnan(value) else f"{value:.{digits}f}", ha="center", va="center", color=colour
            )


def _label_cells(axes: Axes, classes: Sequence[str], shares: Any, name_rows: bool) -> None:
    size, turned = 9 if len(classes) < 6 else 6, len(classes) > 2 and max(map(len, classes)) > 2
    for index, name in enumerate(classes):
        axes.text(index, len(classes) - 0.45, _short(name, 14), ha="center", va="top", size=size, rotation=90 * turned)
        if name_rows:
            axes.text(-0.55, index, _short(name, 14), ha="right", va="center", size=size)
    for row, column in np.argwhere(shares >= (0 if len(classes) < 6 else 5)):
        share = shares[row, column]
        colour = "white" if share > 40 else "black"
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", size=size, color=colour, in_layout=False)

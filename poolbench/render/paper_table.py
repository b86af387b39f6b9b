"""One table of operators × settings, from one report or several."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from poolbench.analysis.entries import entry_names
from poolbench.errors import InputError
from poolbench.render.blocks import Table, listed
from poolbench.render.names import sweep_names
from poolbench.render.summary import by_setting
from poolbench.results.metrics import METRICS, Metric
from poolbench.results.report import OperatorRecord, Report, Standing

_MARKS = {"better": "+", "worse": "−", "equivalent": "=", "inconclusive": "?"}
_NO_VERDICT = "·"
_LATENCY = "Latency (ms)"
_MOST_CHOICES = 4
_MOST_BESIDE_COSTS = 2
"""With more settings than this, the costs go below the results and not beside them."""


@dataclass
class _Cell:
    """One operator in one setting."""

    standing: Standing
    record: OperatorRecord | None
    parameters: float | None
    verdicts: dict[str, str] = field(default_factory=dict)
    """By baseline."""
    best: bool = False

    @property
    def multiply_adds(self) -> int | None:
        return self.record.multiply_adds if self.record else None

    @property
    def latency(self) -> float | None:
        return self.record.latency if self.record else None


_COSTS: dict[str, Callable[[_Cell], str]] = {
    "Params": lambda cell: _count(cell.parameters),
    "Mult-adds": lambda cell: _count(cell.multiply_adds),
    _LATENCY: lambda cell: "–" if cell.latency is None else _digits(cell.latency * 1e3, 2),
}


class PaperTable:
    def __init__(self, reports: Sequence[Report]) -> None:
        """The reports are analysed, and carry their display names."""
        if len(metrics := dict.fromkeys(report.metric for report in reports)) > 1:
            raise InputError(f"the reports rank by {listed(list(metrics))}: choose one with --metric")
        self._reports, self._metric = reports, METRICS[reports[0].metric]
        self._columns: dict[str, dict[str, _Cell]] = {}
        """By setting, then by operator."""
        for heading, cells in _columns(reports):
            self._columns[heading] = cells
            _mark_best(list(cells.values()), self._metric)
        every = [(name, cell) for cells in self._columns.values() for name, cell in cells.items()]
        self._baselines = list(dict.fromkeys(name for name, cell in every if cell.standing.role == "baseline"))
        self._operators = list(dict.fromkeys([*self._baselines, *(name for name, _ in every)]))

    def table(self) -> Table:
        rows = [[name, *(self._score(cells.get(name)) for cells in self._columns.values())] for name in self._operators]
        placed = {
            (row, column): cell
            for row, name in enumerate(self._operators)
            for column, cells in enumerate(self._columns.values(), 1)
            if (cell := cells.get(name))
        }
        headers, rules = ["Operator", *self._columns], {len(self._baselines)}
        costs = {title: grid for title, show in _COSTS.items() if (grid := self._grid(show))}
        one_network = all(len(set(row)) == 1 for grid in costs.values() for row in grid)
        for title, grid in costs.items():
            if one_network and len(self._columns) <= _MOST_BESIDE_COSTS:
                headers.append(title)
                rows = [[*row, values[0]] for row, values in zip(rows, grid, strict=True)]
            else:
                panel = self._panel(title, grid)
                if len(panel) > 1 or rows[-1][0] not in costs:  # single rows of costs stay together
                    rules.add(len(rows))
                rows += panel
        return Table(
            f"Test {self._metric.title}{' (%)' * self._metric.fraction} of each pooling operator",
            headers,
            rows,
            "l".ljust(len(headers), "r"),
            notes=self._notes(list(placed.values()), costs),
            bold=frozenset(place for place, cell in placed.items() if cell.best),
            marks={place: self._marks(cell) for place, cell in placed.items() if cell.verdicts},
            rules=frozenset(rules),
        )

    def records(self) -> list[dict[str, Any]]:
        """For a spreadsheet: a row for each operator, with the figures unrounded."""
        rows = []
        for name in self._operators:
            row: dict[str, Any] = {"operator": name, "metric": self._reports[0].metric}
            for heading, cells in self._columns.items():
                cell = cells.get(name)
                values = {
                    **{key: cell and getattr(cell.standing, key) for key in ("mean", "std", "n")},
                    "best": cell and cell.best,
                    **{f"against {each}": cell and cell.verdicts.get(each) for each in self._baselines},
                    **{key: cell and getattr(cell, key) for key in ("parameters", "multiply_adds", "latency")},
                }
                row |= {f"{heading}: {key}": value for key, value in values.items()}
            rows.append(row)
        return rows

    def _score(self, cell: _Cell | None) -> str:
        if not cell or cell.standing.mean is None:
            return "failed" if cell and cell.standing.failed else "–"
        spread = "" if cell.standing.std is None else f" ± {self._metric.show(cell.standing.std)}"
        return "*" * _is_incomplete(cell.standing) + self._metric.show(cell.standing.mean) + spread

    def _marks(self, cell: _Cell) -> str:
        return "".join(_MARKS.get(cell.verdicts.get(baseline, ""), _NO_VERDICT) for baseline in self._baselines)

    def _grid(self, show: Callable[[_Cell], str]) -> list[list[str]] | None:
        """A cost for each operator and setting. None if no report has it."""
        columns = self._columns.values()
        grid = [[show(cells[name]) if name in cells else "–" for cells in columns] for name in self._operators]
        return grid if any(text != "–" for row in grid for text in row) else None

    def _panel(self, title: str, grid: list[list[str]]) -> list[list[str]]:
        """One row will do where the operators of each setting agree."""
        shared = [set(column) - {"–"} or {"–"} for column in zip(*grid, strict=True)]
        if title != _LATENCY and all(len(values) == 1 for values in shared):
            return [[title, *(values.pop() for values in shared)]]
        return [[title, *[""] * len(grid[0])], *([name, *row] for name, row in zip(self._operators, grid, strict=True))]

    def _choices(self) -> Iterator[str]:
        """The variant behind each row that stands for a sweep, unless the settings are too many to say."""
        for name in self._operators:
            where = defaultdict(list)
            for heading, cells in self._columns.items():
                if (cell := cells.get(name)) and cell.standing.label != name and "…" not in cell.standing.label:
                    where[cell.standing.label].append(heading)
            if len(where) == 1:
                yield from where
            elif len(self._columns) <= _MOST_CHOICES:
                yield from (f"{label} in {listed(headings)}" for label, headings in where.items())

    def _notes(self, cells: Sequence[_Cell], costs: dict[str, list[list[str]]]) -> list[str]:
        counts = sorted({cell.standing.n for cell in cells if cell.standing.n}) or [0]
        runs = f"{counts[0]}" + f" to {counts[-1]}" * (len(counts) > 1)
        folded = any(setting.folds for report in self._reports for setting in report.settings)
        unit = "runs (seeds × folds)" if folded else "seed" + "s" * (counts != [1])
        best = "best" if self._metric.fraction else "lowest"
        notes = [f"Mean ± standard deviation over {runs} {unit}; the {best} is in bold."]
        if used := {mark for cell in cells if cell.verdicts for mark in self._marks(cell)}:
            meanings = {mark: verdict for verdict, mark in _MARKS.items()} | {_NO_VERDICT: "no verdict"}
            legend = ", ".join(f"{mark} {meaning}" for mark, meaning in meanings.items() if mark in used)
            order = ", in that order" * (len(self._baselines) > 1)
            notes.append(f"Marks give the verdict against {listed(self._baselines)}{order}: {legend}.")
        if chosen := dict.fromkeys(self._choices()):
            notes.append(f"Chosen on validation data: {'; '.join(chosen)}.")
        if any(cell.standing.mean is not None and _is_incomplete(cell.standing) for cell in cells):
            notes.append("* Some of its trials failed or did not run.")
        settings = [setting for report in self._reports for setting in report.settings]
        if "Params" in costs and any(each.config.get("architecture", {}).get("freeze") for each in settings):
            notes.append("Params leaves out frozen weights.")
        if "Mult-adds" in costs:
            notes.append("Multiply-adds are those of convolutions and matrix products, for one image.")
        if _LATENCY in costs:
            machines = dict.fromkeys(_machine(report) for report in self._reports)
            notes.append(f"Latency is the whole network's, for one image, on {listed(list(machines))}.")
        if any(cell.multiply_adds is not None and cell.standing.n and cell.latency is None for cell in cells):
            notes.append("A latency that was not steady is left out.")
        return notes


def _columns(reports: Sequence[Report]) -> list[tuple[str, dict[str, _Cell]]]:
    """A heading that two reports share is followed by each report's name, and by its number if that is shared too."""
    found = [(number, report, *column) for number, report in enumerate(reports, 1) for column in _cells(report).items()]
    headings = Counter(setting for _, _, setting, _ in found)
    named = Counter((report.name, setting) for _, report, setting, _ in found)
    return [
        (
            setting
            if headings[setting] == 1
            else f"{setting} ({report.name}{f' {number}' * (named[report.name, setting] > 1)})",
            cells,
        )
        for number, report, setting, cells in found
    ]


def _cells(report: Report) -> dict[str, dict[str, _Cell]]:
    """By setting and operator, in the recipe's order. A sweep has one cell, of the variant that was chosen."""
    short, standings = sweep_names(report), by_setting(report.leaderboard)
    names = {key: short.get(name, name) for key, name in entry_names(report).items()}
    sizes = {(each.setting, each.label): each.metrics.get("parameters") for each in report.trials if each.metrics}
    found: dict[str, dict[str, _Cell]] = {}
    for setting in report.settings:
        records = {each.label: each for each in setting.operators}
        order = {label: place for place, each in enumerate(setting.operators) for label in (each.label, each.sweep)}
        cells = found[setting.name] = {}
        for standing in sorted(standings[setting.name], key=lambda each: order.get(each.label, len(order))):
            if key := standing.entry and (setting.name, standing.label):
                if standing.role == "baseline" and names[key] in cells:  # a sweep that is also a candidate
                    names[key] = f"baseline {names[key]}"
                cells[names[key]] = _Cell(standing, records.get(standing.label), sizes.get(key))
    for pair in report.comparisons:
        candidate, baseline = names.get((pair.setting, pair.candidate)), names.get((pair.setting, pair.baseline))
        if candidate and baseline:
            found[pair.setting][candidate].verdicts[baseline] = pair.verdict
    return found


def _mark_best(cells: Sequence[_Cell], metric: Metric) -> None:
    """All that tie as printed. An operator that lost trials or learned nothing cannot be the best."""
    sound = [cell for cell in cells if cell.standing.learned and cell.standing.n and not _is_incomplete(cell.standing)]
    best = max((cell.standing.mean or 0 for cell in sound), key=lambda mean: metric.sign * mean, default=None)
    for cell in sound:
        cell.best = metric.show(cell.standing.mean) == metric.show(best)


def _is_incomplete(standing: Standing) -> bool:
    return bool(standing.failed or standing.missing)


def _machine(report: Report) -> str:
    return "one core of " * (report.environment.device == "cpu") + report.environment.hardware


def _count(value: float | None) -> str:
    """To three digits: 61706 is 61.7k."""
    if value is None:
        return "–"
    rounded = float(f"{value:.3g}")
    scale, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if rounded >= pair[0]), (1, ""))
    return _digits(rounded / scale, 3) + suffix if suffix else f"{value:.0f}"


def _digits(value: float, digits: int) -> str:
    """With this many significant digits, and never with an exponent."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:.{max(digits - 1 - exponent, 0)}f}"

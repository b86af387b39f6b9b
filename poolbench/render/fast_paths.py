"""Which fast paths served each operator, and why the others did not."""

from collections import defaultdict

from poolbench.render.blocks import Table, listed
from poolbench.results.report import SettingRecord


def fast_path_tables(setting: SettingRecord) -> list[Table]:
    """One table, in which operators that fared alike share their rows; none for a report that does not say."""
    alike = defaultdict(list)
    for operator in setting.operators:
        if operator.fast_paths:
            alike[tuple(operator.fast_paths.items())].append(operator.label)
    rows = []
    for paths, labels in alike.items():
        by_reason = defaultdict(list)
        for path, reason in sorted(paths, key=lambda pair: pair[1] is not None):
            by_reason[reason].append(path)
        for number, (reason, names) in enumerate(by_reason.items()):
            use = "served" if reason is None else f"not used: {reason}"
            rows.append(["" if number else listed(labels), ", ".join(names), use])
    note = "A fast path serves only where it agrees with ordinary PyTorch, which is checked again in every epoch."
    return [Table("Fast paths", ["operators", "paths", "use"], rows, "lll", notes=[note])] if rows else []

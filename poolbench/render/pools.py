"""The pools of each network in a study, and which of them are swapped."""

from poolbench.render.blocks import Table
from poolbench.results.report import PoolRecord, Report


def pool_tables(report: Report) -> list[Table]:
    """Settings that agree in their pools share a table."""
    tables: dict[str, Table] = {}
    for setting in report.settings:
        rows = [
            [pool.name, f"{pool.kind} {pool.windows}".strip(), _status(pool, pool.name in setting.sites)]
            for pool in setting.pools
        ]
        notes = [f"{pool.name} ({pool.where}): {pool.obstacle}" for pool in setting.pools if pool.obstacle]
        if rows:
            table = Table(f"Pools in {setting.name}", ["site", "own pooling", "swapped"], rows, "lll", notes=notes)
            tables.setdefault(repr([rows, notes]), table)
    return list(tables.values())


def _status(pool: PoolRecord, is_swapped: bool) -> str:
    if pool.obstacle:
        return "cannot be"
    return "yes" if is_swapped else "no" if pool.downsamples else "only if named"

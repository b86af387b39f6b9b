"""What `speed` prints."""

from typing import Any

from poolbench.render.blocks import Table


def speed_table(found: dict[str, Any]) -> Table:
    rows = [
        [
            row["label"],
            f"{row['seconds'] * 1e3:.2f}",
            f"{row['time_ratio']:.1f}×",
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['memory_ratio']:.1f}×",
        ]
        for row in found["operators"]
        if "seconds" in row
    ]
    untimed = [
        f"{row['label']} {key}: {row[key]}"
        for row in found["operators"]
        for key in ("refused", "failed", "unsteady")
        if key in row
    ]
    windows = ", ".join(f"{key} {value}" for key, value in found["geometry"].items() if value)
    method = f"Forward and backward, uncompiled, float32, channels_last, one thread; {found['hardware']}."
    headers = ["operator", "ms", "time / max", "peak MB", "memory / max"]
    return Table(f"{'×'.join(map(str, found['shape']))}, {windows}", headers, rows, "lrrrr", notes=[*untimed, method])

"""The files that a person sees in a folder."""

import os
from contextlib import suppress
from pathlib import Path

_LITTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def visible_names(root: Path) -> list[str]:
    """Every file below a folder, through links, without hidden files and archive litter.

    The paths are relative, sorted and written with `/`. They are strings because `Path` objects would take longer
    to make than small images take to decode.
    """
    return _names(root, "", {folder.resolve() for folder in (root, *root.parents)})


def visible_files(root: Path) -> list[Path]:
    """The visible files below a folder, or the one file that `root` is."""
    if root.is_dir():
        return [root / name for name in visible_names(root)]
    return [root] if root.exists() else []


def file_states(root: Path) -> list[tuple[str, int, int, int]]:
    """Each visible file's path, size and times, which change when its content does."""
    states = []
    for path in [f"{root}/{name}" for name in visible_names(root)] if root.is_dir() else [str(root)]:
        with suppress(OSError):
            state = os.stat(path)  # noqa: PTH116
            states.append((path, state.st_size, state.st_mtime_ns, state.st_ctime_ns))
    return states


def _names(folder: Path, prefix: str, above: set[Path]) -> list[str]:
    """`above` holds the real folders that lead here: a link to one of them would never end."""
    names, entries = [], []
    with suppress(OSError), os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and entry.name not in _LITTER]
    for entry in sorted(entries, key=lambda entry: os.path.normcase(entry.name)):
        if not entry.is_dir():
            names.append(prefix + entry.name)
        elif (real := Path(entry).resolve()) not in above:
            names += _names(real, f"{prefix}{entry.name}/", above | {real})
    return names

"""The files that a person sees in a folder."""

import os
from pathlib import Path


def visible_files(root: Path) -> list[Path]:
    """Every file below `root`, sorted, through links, without hidden files and archive litter."""
    if not root.is_dir():
        return [root] if root.exists() else []
    files = []
    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = [name for name in folders if _shown(name) and (here / name).resolve() not in above]
        files += [here / name for name in names if _shown(name)]
    return sorted(files)


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")

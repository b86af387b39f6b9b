"""Tells a new package's workflow where to install this very poolbench from.

The answer is committed with the package, since pull requests from forks get no repository variables or secrets.
"""

import base64
import hashlib
import json
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from poolbench.files import replacing
from poolbench.plugin.loading.source_scan import POOLBENCH
from poolbench.recipe.document import shipped_recipes


def pin_poolbench(package: Path) -> str:
    """A requirement for pip. An installation from local files is packed into the package, as CI cannot reach those."""
    installed = metadata.distribution("poolbench")
    # Installers record any origin other than an index (PEP 610), and leave credentials out.
    if not (origin := json.loads(installed.read_text("direct_url.json") or "null")):
        return f"poolbench=={installed.version}"
    if urlsplit(origin["url"]).scheme == "https":
        url, repository = origin["url"], origin.get("vcs_info")
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}" if repository else url
        return f"poolbench @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")
    wheel = f".github/poolbench-{installed.version}-py3-none-any.whl"
    _write_wheel(installed, package / wheel)
    return f"./{wheel}"


def _write_wheel(installed: metadata.Distribution, target: Path) -> None:
    """From the installed files, because the source tree and its build tools may be gone."""
    sources = [path for path in sorted(POOLBENCH.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    files = {path.relative_to(POOLBENCH.parent).as_posix(): path.read_bytes() for path in sources}
    files |= {f"poolbench/recipes/{path.name}": path.read_bytes() for path in shipped_recipes().values()}
    about = f"poolbench-{installed.version}.dist-info"
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{about}/{name}"] = (installed.read_text(name) or "").encode()
    record = [f"{name},sha256={_hash(content)},{len(content)}" for name, content in files.items()]
    files[f"{about}/RECORD"] = "\n".join([*record, f"{about}/RECORD,,", ""]).encode()
    with replacing(target) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")

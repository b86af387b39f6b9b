"""`poolbench new`: a plugin package that works as it stands."""

import keyword
import re
import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from poolbench.errors import InputError
from poolbench.files import write_text
from poolbench.plugin import API_VERSION
from poolbench.plugin.component import canonical
from poolbench.plugin.registry import Registry
from poolbench.scaffold.pinning import pin_poolbench


def write_package(wanted: str, kind: str, into: Path) -> Path:
    name = canonical(wanted)
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 60:
        raise InputError(f"{wanted!r} cannot name a package: start with a letter, and use letters, digits and hyphens")
    folder = into.expanduser() / name
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} already exists: choose another name, or another folder with --into")
    if taken := [each.origin.name for each in Registry().registrations(kind) if each.name == name]:
        raise InputError(f"{taken[0]} already has the {kind} {name}: choose another name")
    module, title = f"poolbench_{name.replace('-', '_')}", name.title().replace("-", "")
    if keyword.iskeyword(title) or title in (
        "Architecture",
        "Data",
        "Dataset",
        "Field",
        "Part",
        "Site",
        "Tensor",
        "WindowOperator",
    ):
        title = f"My{title}"
    templates = Environment(
        loader=PackageLoader("poolbench.scaffold"),
        variable_start_string="<<",  # GitHub's workflows use the usual braces
        variable_end_string=">>",
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    requirement = pin_poolbench(folder)
    for template, target in {
        f"{kind}.py": f"{module}.py",
        "test.py": f"tests/test_{module}.py",
        "pyproject.toml": "pyproject.toml",
        "recipe.yaml": "recipe.yaml",
        "workflow.yml": ".github/workflows/ci.yml",
        "requirements.txt": ".github/requirements.txt",
        "dependabot.yml": ".github/dependabot.yml",
        "readme.md": "README.md",
        "gitignore": ".gitignore",
    }.items():
        text = templates.get_template(f"{template}.jinja").render(
            name=name, kind=kind, module=module, title=title, api=API_VERSION, poolbench=requirement
        )
        write_text(folder / target, text)
    return folder


def next_steps(folder: Path) -> str:
    steps = [f"cd {shlex.quote(str(folder))}", 'pip install -e ".[test]"', "pytest", "poolbench run recipe.yaml"]
    return "\n  ".join([f"Wrote {folder}. Next:", *steps])

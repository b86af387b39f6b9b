"""What a source file imports and which data files it names, found without running it.

This sees imports inside functions that have not run yet. What a scan cannot see is found by `reads`.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path

from poolbench.plugin.loading import libraries

POOLBENCH = Path(__file__).parents[2]

NATIVELY_READ = (".safetensors", ".pt", ".onnx", ".h5", ".hdf5", ".nc", ".parquet", ".feather")
"""Formats whose readers open the file in compiled code, where Python's audit hooks do not see it."""

BUILT_INS = ("poolbench.operators", "poolbench.architectures", "poolbench.datasets")
_NEVER_TRUE_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


@dataclass
class Dependencies:
    """The files that some code imports, directly or through others, and the top-level names that they import."""

    find: Callable[[str], ModuleSpec | None] = lambda name: None
    """Locates a top-level module, if its source is to be followed."""
    files: set[Path] = field(default_factory=set)
    names: set[str] = field(default_factory=set)

    def add_files(self, files: Iterable[Path]) -> None:
        waiting = list(files)
        while waiting:
            if (file := waiting.pop()) in self.files:
                continue
            self.files.add(file)
            for level, name in imports(file):
                if level:
                    waiting += _files_along(file.parents[min(level, len(file.parents)) - 1], name)
                else:
                    waiting += self._files_of(name)

    def add_module(self, name: str) -> None:
        self.add_files(self._files_of(name))

    def _files_of(self, name: str) -> list[Path]:
        top = name.partition(".")[0]
        if top == "poolbench":
            return _built_in_files(name)
        self.names.add(top)
        spec = self.find(top) if libraries.can_decide_results(top) else None
        return (
            [file for place in libraries.locations(spec) for file in _files_along(place.parent, name)] if spec else []
        )


def _built_in_files(name: str) -> list[Path]:
    """Only the file that is named: a package's `__init__` imports every built-in, and decides nothing."""
    if name in ("poolbench", "poolbench.create_operator"):  # these reach any operator by its name
        name = "poolbench.operators"
    return _files_along(POOLBENCH.parent, name)[-1:] if name.startswith(BUILT_INS) else []


def _files_along(folder: Path, name: str) -> list[Path]:
    """The files that importing the dotted name from `folder` runs. Its last part may be an attribute."""
    files = []
    for part in name.split("."):
        candidates = [folder / part / "__init__.py", *(folder / f"{part}{suffix}" for suffix in all_suffixes())]
        files += [file for file in candidates if file.is_file()][:1]
        folder /= part
    return files


def imports(file: Path) -> Iterator[tuple[int, str]]:
    """The dotted name of each thing that a file imports, with the number of dots before it."""
    for node in _nodes(file):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module}.{alias.name}" if module else alias.name) for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                yield 0, name


def natively_read_files(file: Path) -> set[Path]:
    """Existing files of a natively read format that the source names, from its own folder or the working one."""
    found = set()
    for node in _nodes(file):
        if (parts := _path_parts(node)) and parts[-1].endswith(NATIVELY_READ):
            starts = (file.parent, file.parent.parent, Path.cwd())
            with suppress(OSError):  # the text may be too long to be a file's name
                found |= {path for start in starts if (path := start.joinpath(*parts)).is_file()}
    return found


def _path_parts(node: ast.AST) -> list[str]:
    """The literal parts of `"a/b"`, `folder / "a" / "b"` or `join(folder, "a", "b")`."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.BinOp(op=ast.Div(), left=left, right=right):
            return _path_parts(left) + _path_parts(right)
        case ast.Call(args=arguments):
            return [part for argument in arguments for part in _path_parts(argument)]
    return []


def _nodes(file: Path) -> Iterator[ast.AST]:
    """Every node that can run when the file is imported and used. A file that is not valid Python has none."""
    try:
        waiting: list[ast.AST] = [ast.parse(file.read_bytes())] if file.suffix == ".py" else []
    except (OSError, SyntaxError, ValueError):
        return
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE_ON_IMPORT:
            waiting += node.orelse
        else:
            waiting += ast.iter_child_nodes(node)

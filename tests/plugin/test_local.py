import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from poolbench import InputError
from poolbench.plugin import local
from poolbench.plugin.loading import reads
from poolbench.plugin.local import LocalPlugin, import_code

HERE = "import importlib, pickle, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"

# Each way to reach a helper: the helper's file, and a plugin whose `value()` gives the helper's VALUE.
IMPORTS = {
    "neighbour": ("code/formula.py", "from formula import VALUE\ndef value(): return VALUE"),
    "relative": ("code/formula.py", "from .formula import VALUE\ndef value(): return VALUE"),
    "package": ("code/tools/__init__.py", "import tools\ndef value(): return tools.VALUE"),
    "folder": ("code/tools/formula.py", "import tools.formula\ndef value(): return tools.formula.VALUE"),
    "in a function": ("code/formula.py", "def value():\n import formula\n return formula.VALUE"),
    "added path": (
        "lib/formula.py",
        "sys.path.append(str(HERE.parent / 'lib'))\ndef value():\n import formula\n return formula.VALUE",
    ),
    "path added for a moment": (
        "lib/formula.py",
        "sys.path.insert(0, str(HERE / '../lib'))\nimport formula\nsys.path.pop(0)\ndef value(): return formula.VALUE",
    ),
    "by name": ("code/tools/formula.py", "def value(): return importlib.import_module('tools.formula').VALUE"),
    "unpickled": ("code/formula.py", "import formula\ndef value(): return pickle.loads(b'cformula\\nVALUE\\n.')"),
    "by file": (
        "lib/formula.py",
        "import runpy\nVALUE = runpy.run_path(str(HERE.parent / 'lib/formula.py'))['VALUE']\ndef value(): return VALUE",
    ),
    "a library's name": ("code/tabulate.py", "from tabulate import VALUE\ndef value(): return VALUE"),
}
each_import = pytest.mark.parametrize(("helper", "source"), IMPORTS.values(), ids=IMPORTS)


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(local, "_installed", {})


@pytest.fixture
def project(write):
    def project(name, helper, source, value):
        write(f"{name}/{helper}", f"VALUE = {value}")
        return write(f"{name}/code/plugin.py", HERE + source)

    return project


@each_import
def test_two_plugins_each_get_their_own_helper_of_one_name(project, helper, source):
    path_before = list(sys.path)
    first, second = (LocalPlugin.read(project(f"p{value}", helper, source, value))[1] for value in (1, 2))
    assert [first.value(), second.value(), first.value()] == [1, 2, 1]
    assert sys.path == path_before


def test_paths_that_plugins_add_while_they_run_stay_apart(project):
    source = "def value():\n sys.path.append(str(HERE.parent / 'lib'))\n import formula\n return formula.VALUE"
    first, second = (LocalPlugin.read(project(f"p{value}", "lib/formula.py", source, value))[1] for value in (1, 2))
    assert [first.value(), second.value(), first.value()] == [1, 2, 1]


@each_import
def test_a_second_reading_sees_an_edited_helper_and_a_moved_project_keeps_its_digest(project, helper, source):
    plugin, module = LocalPlugin.read(project("p", helper, source, 1))
    assert module.value() == 1
    edited, module = LocalPlugin.read(project("p", helper, source, 2))
    assert module.value() == 2
    assert plugin.digest != edited.digest == LocalPlugin.read(project("moved", helper, source, 2))[0].digest


@each_import
@pytest.mark.parametrize("fate", ["deleted", "edited"])
def test_a_worker_gets_the_helpers_as_they_were_read(project, helper, source, fate):
    path = project("p", helper, source, 1)
    sent = pickle.dumps(LocalPlugin.read(path)[0])
    if fate == "deleted":
        shutil.rmtree("p")
    else:
        project("p", helper, source, 2)
    pickle.loads(sent).install()
    assert import_code(path).value() == 1


def test_a_helper_neither_hides_nor_is_hidden_by_the_programs_own_module(project, write, tmp_path):
    write("notebook/formula.py", "VALUE = 0")
    sys.path.insert(0, str(tmp_path / "notebook"))
    import formula

    assert LocalPlugin.read(project("p", *IMPORTS["neighbour"], 1))[1].value() == 1
    assert sys.modules["formula"] is formula


def test_an_import_path_is_read_again_after_an_edit_and_travels(write, tmp_path):
    write("src/layers/__init__.py", "")
    write("src/layers/pool.py", "from layers.gain import GAIN")
    write("src/layers/gain.py", "GAIN = 1")
    sys.path.append(str(tmp_path / "src"))
    assert import_code("layers.pool") is import_code("layers.pool")
    write("src/layers/gain.py", "GAIN = 2")
    plugin, module = local.load("layers.pool")
    shutil.rmtree("src")
    plugin.install()
    assert (module.GAIN, import_code("layers.pool").GAIN) == (2, 2)


def test_an_installed_library_is_shared_and_known_by_its_version():
    import tabulate

    plugin, module = local.load("tabulate")
    assert (module, plugin.versions, plugin.contents) == (tabulate, {"tabulate": tabulate.__version__}, {})


def test_a_file_inside_a_package_can_import_from_the_packages_above_it(write):
    write("repo/net/__init__.py", "")
    write("repo/net/gain.py", "GAIN = 3")
    write("repo/net/models/__init__.py", "")
    path = write("repo/net/models/small.py", "from ..gain import GAIN\nimport net.gain")
    assert import_code(path).GAIN == import_code(path).net.gain.GAIN == 3


def test_a_missing_helper_is_named_as_the_user_wrote_it(write):
    write("tools/__init__.py", "")
    with pytest.raises(InputError, match=r"^mine\.py: ModuleNotFoundError: No module named 'tools\.gone'$"):
        import_code(write("mine.py", "import tools.gone"))


def test_files_read_on_import_are_in_the_digest_and_travel(write):
    path = write("code/mine.py", HERE + "import numpy\nVALUE = numpy.load(HERE / 'table.npy').item()")
    np.save("code/table.npy", 1)
    plugin = LocalPlugin.read(path)[0]
    np.save("code/table.npy", 2)
    assert LocalPlugin.read(path)[0].digest != plugin.digest
    plugin.install()
    assert import_code(path).VALUE == 1


def test_a_named_file_that_compiled_code_would_read_is_in_the_digest(write):
    path = write("code/mine.py", HERE + "def weights(): return load_file(HERE / 'saved' / 'w.safetensors')")
    digests = set()
    for content in "ab":
        write("code/saved/w.safetensors", content)
        digests.add(LocalPlugin.read(path)[0].digest)
    assert len(digests) == 2


def test_only_a_plugins_own_inputs_are_noticed_while_it_runs(write, tmp_path):
    source = """
def run():
    import scipy.signal.windows, tempfile
    (HERE / "gain.txt").read_text(encoding="utf-8")
    (HERE / "gain.txt").read_text(encoding="utf-8")
    Path("near.txt").read_bytes()
    list((HERE / "tables").iterdir())
    (HERE / "log.txt").write_bytes(b"written")
    (HERE / "log.txt").read_bytes()
    with tempfile.TemporaryDirectory(), open(os.devnull, "rb"):
        pass
"""
    for name in ("code/gain.txt", "near.txt", "code/tables/one.txt", "other.txt"):
        write(name, "1")
    module, seen = import_code(write("code/mine.py", "import os\n" + HERE + source)), []
    with reads.listening(seen.append):
        module.run()
        Path("other.txt").read_bytes()
    assert [read.path for read in seen] == [tmp_path / "code/gain.txt", Path("near.txt"), tmp_path / "code/tables"]

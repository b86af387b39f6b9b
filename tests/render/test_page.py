import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from poolbench.analysis.leaderboard import analyse
from poolbench.render.html import html_page

SCRIPT = "<script>document.title='run'</script>$\\x$"


@pytest.fixture
def report(run, recipe, with_costs):
    np.savez("named.npz", **np.load(recipe["dataset"]["path"]), classes=[SCRIPT, "b", "c"])
    operators = [{"name": "alpha", "alpha": [0.2, 0.8]}, {"name": "t-max-avg", "k": [2, 3], "threshold": [0.1, 0.7]}]
    changes = {"name": SCRIPT, "dataset": {"name": "npz", "path": "named.npz"}, "operators": operators, "seeds": 3}
    return run(recipe | changes, out="out")


def test_the_page_holds_every_figure_and_shows_no_private_image_or_folder(report, tmp_path):
    page = Path("out/report.html").read_text(encoding="utf-8")
    figures = dict(re.findall(r'<img alt="([\w-]+)" src="data:image/svg\+xml;base64,([^"]+)"', page))
    assert list(figures) == ["differences", "sweep-1", "sweep-2", "curves", "roc", "confusion", "cost"]
    assert "<script…" in "".join(ElementTree.fromstring(base64.b64decode(figures["confusion"])).itertext())
    assert re.findall(r'(?:src|href)="(?!data:)', page) == []
    assert "<script" not in page
    assert str(tmp_path) not in page + Path("out/report.json").read_text(encoding="utf-8")


def test_a_preview_of_private_data_shows_a_pattern_and_not_the_data(run, recipe, stripes):
    previews = [
        run(recipe | {"dataset": stripes(f"{seed}.npz", test_seed=seed), "seeds": 1}).trials[0].preview
        for seed in (1, 2)
    ]
    assert previews[0] is not None
    assert previews[0] == previews[1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_every_picture_loads_and_nothing_overflows(report, tmp_path):
    Path("frame.html").write_text(
        """<iframe src="out/report.html" width="700" onload="
        const page = this.contentDocument, root = page.documentElement, images = [...page.images];
        document.body.textContent = ['broken', images.filter(image => !image.naturalWidth).length, 'of', images.length,
            'overflow', root.scrollWidth - root.clientWidth, page.querySelector('h1').innerText.length].join(' ')
    "></iframe>""",
        encoding="utf-8",
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    words = [
        "chromium",
        *flags.split(),
        offline,
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "frame.html").as_uri(),
    ]
    shown = subprocess.run(words, capture_output=True, text=True, timeout=200).stdout
    assert f"broken 0 of 20 overflow 0 {len(SCRIPT)}" in shown


def test_a_thousand_trials_make_a_small_page(report):
    names = [f"setting {number}" for number in range(45)]
    settings = [report.settings[0].model_copy(update={"name": name}) for name in names]
    trials = [trial.model_copy(update={"setting": name}) for name in names for trial in report.trials]
    assert len(trials) > 1000
    assert len(html_page(analyse(report.model_copy(update={"settings": settings, "trials": trials}))).encode()) < 5e6

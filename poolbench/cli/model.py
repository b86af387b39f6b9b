"""The commands that use a trained network."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ReportFile = Annotated[Path, Argument(help="A report.json, or its folder.")]
Label = Annotated[
    str | None, Option(metavar="LABEL", help="Whose network to use.", show_default="the leaderboard's first")
]
SettingName = Annotated[str | None, Option(metavar="NAME", help="Which setting, if the report has several.")]
StoreFolder = Annotated[Path, Option(help="The study's store.")]
RecipeFile = Annotated[Path | None, Option(help="The study's recipe, if it has moved or the store is another.")]
Device = Annotated[str, Option(help="Where to train, if the weights were not kept.")]


def predict(
    report: ReportFile,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    operator: Label = None,
    setting: SettingName = None,
    store: StoreFolder = Path(".poolbench"),
    recipe: RecipeFile = None,
    device: Device = "auto",
) -> None:
    """Classify images with a study's network. Prints CSV: file, class, and each class's probability."""
    from poolbench.errors import InputError
    from poolbench.inference.loading import load_model
    from poolbench.render.spreadsheet import csv_text

    if missing := [path for path in images if not path.expanduser().exists()]:  # before any training
        raise InputError(f"no file or folder at {missing[0]}")
    model = load_model(report, operator, setting=setting, store=store, recipe=recipe, device=device)
    rows = [
        [file, model.classes[int(shares.argmax())], *(round(share, 6) for share in shares.tolist())]
        for file, shares in model.predict(images).items()
    ]
    sys.stdout.write(csv_text([["file", "class", *model.classes], *rows]))


def export(
    report: ReportFile,
    output: Annotated[Path, Option(metavar="FILE", help="A name that ends in .pt2 or .onnx.")],
    operator: Label = None,
    setting: SettingName = None,
    store: StoreFolder = Path(".poolbench"),
    recipe: RecipeFile = None,
    device: Device = "auto",
) -> None:
    """Write a study's network as a file that runs without poolbench."""
    from poolbench.inference.exporting import check_output
    from poolbench.inference.loading import load_model

    check_output(output)
    model = load_model(report, operator, setting=setting, store=store, recipe=recipe, device=device)
    model.export(output)
    shape, (low, high) = "×".join(map(str, model.image_shape)), model.pixel_range
    print(
        f"Wrote {output}: from N×{shape} pixels, scaled from {low:g}…{high:g} to 0…1, to N×{len(model.classes)} logits",
        file=sys.stderr,
    )

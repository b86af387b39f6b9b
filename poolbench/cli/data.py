from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from poolbench.errors import InputError


def data(
    recipe: Annotated[Path, Argument(help="A YAML file, or the name of a shipped recipe.")],
    sheet: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw training images of each class as the network sees them.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the recipe, as in dataset.resize=pad.")
    ] = None,
) -> None:
    """Show a recipe's data: its classes, groups, image size and pixel range."""
    from poolbench.recipe.document import parse_override, read

    document = read(recipe, dict(map(parse_override, overrides or [])))
    if sheet and sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet {sheet}: the sheet is a PNG, so end its name with .png")

    from poolbench.files import replacing
    from poolbench.recipe.plan import checked_plan
    from poolbench.render.data import data_tables
    from poolbench.render.progress import Progress
    from poolbench.render.terminal import show
    from poolbench.study.data import described, look_at_data, sample_images

    progress = Progress()
    plan = checked_plan(document)
    found = look_at_data(plan, progress.say)
    show([*data_tables(described(plan, found.decoded, found.summaries)), *(f"Note: {note}" for note in found.notes)])
    if sheet:
        from poolbench.render.contact_sheet import contact_sheet

        picture = contact_sheet(sample_images(plan, found))
        with replacing(sheet.expanduser()) as file:
            file.write(picture)
        progress.say(f"Wrote {sheet}")

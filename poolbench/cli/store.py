import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from poolbench.cli.outcomes import explaining
from poolbench.render.blocks import printable

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Show, free or join what a store holds.")

Folder = Annotated[Path, Option("--store", metavar="DIR", help="Where finished trials are kept.")]
_DEFAULT = Path(".poolbench")


def _warn(message: str) -> None:
    print(printable(message), file=sys.stderr)


@app.command("list")
@explaining
def listing(store: Folder = _DEFAULT, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show the store's trials by study, and the cache of decoded data and features."""
    from poolbench.render import store as words
    from poolbench.render.terminal import show
    from poolbench.results.inventory import existing_store, take_inventory

    inventory = take_inventory(existing_store(store, _warn))
    if as_json:
        print(json.dumps(words.contents(inventory), indent=1))
    else:
        show(words.listing(inventory))


@app.command("prune")
@explaining
def prune(
    store: Folder = _DEFAULT,
    study: Annotated[list[str] | None, Option(metavar="NAME", help="Also forget this study, by name or ID.")] = None,
    older_than: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Also forget studies that have not run for this long.")
    ] = None,
    cache: Annotated[bool, Option("--cache", help="Free all decoded data and features that no live run uses.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be freed.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Say what no study uses any longer, then free it."""
    from poolbench.render import store as words
    from poolbench.render.terminal import show
    from poolbench.results import pruning
    from poolbench.results.inventory import existing_store, take_inventory

    inventory = take_inventory(existing_store(store, _warn))
    planned = pruning.plan_pruning(inventory, pruning.chosen_studies(inventory, study or [], older_than), cache)
    show(words.proposal(planned))
    if dry_run or planned.is_empty:
        return
    if yes or _agrees():
        show([words.freed(pruning.prune(inventory.store, planned))])
    else:
        show(["Nothing was freed. With --yes, prune does not ask."])


def _agrees() -> bool:
    try:
        return typer.confirm("Free it?")
    except typer.Abort:  # a script gives no answer
        print()
        return False


@app.command("merge")
@explaining
def merge(
    sources: Annotated[list[Path], Argument(help="The stores to take trials from.")], store: Folder = _DEFAULT
) -> None:
    """Add other stores' trials to this one. The others are only read."""
    from poolbench.render.store import merge_summary
    from poolbench.render.terminal import show
    from poolbench.results import merging
    from poolbench.results.inventory import existing_store
    from poolbench.results.store import Store

    others = [existing_store(source, _warn, read_only=True) for source in sources]
    target = Store(store, _warn)
    for source, other in zip(sources, others, strict=True):
        show(merge_summary(str(source), merging.merge(other, target)))

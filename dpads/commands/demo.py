"""`dpads demo`."""

import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit, saved

if TYPE_CHECKING:
    from dpads.runs.released.run import Run

log = logging.getLogger(__name__)

_EPSILON, _HOLDOUT = 4, 0.2


@click.command()
@click.option("--rows", type=click.IntRange(1000), default=100_000, show_default=True)
@click.option("--out", type=options.PATH, help="Keep the run in this folder.")
@options.as_json
def demo(rows: int, out: Path | None, as_json: bool) -> None:
    """Train on a generated click log, with and without privacy."""
    from dpads.data.synth.ads import write_log
    from dpads.runs.checkpoint import disposable_run

    with tempfile.TemporaryDirectory() as folder:
        log.info(
            "This demo runs, on synthetic rows:\n"
            f"  dpads synth display-ads --rows {rows} --out clicks.tsv\n"
            f"  dpads train clicks.tsv --epsilon {_EPSILON} --holdout {_HOLDOUT} --out run"
        )
        write_log("display-ads", clicks := Path(folder, "clicks.tsv"), rows)
        with disposable_run(path := out or Path(folder, "run")):
            reference = None if as_json else _train(clicks, {"method": "non-private"}, None)
            run = _train(clicks, {"method": "hybrid-plus", "epsilon": _EPSILON}, path)
    emit(
        as_json,
        {"run": str(path), "metrics": run.metrics, "privacy": run.privacy.to_dict()},
        run.privacy.summary(),
        reference and _comparison(run.metrics, reference.metrics),
        saved(out, run.privacy) if out else "To train on your own log, see docs/tutorial.md.",
    )


def _train(clicks: Path, settings: dict[str, Any], out: Path | None) -> "Run":
    from dpads.data.schema import Schema
    from dpads.training import recipes

    log.info(f"Training with the method {settings['method']}.")
    model = recipes.make_model(schema := Schema.display_ads(), {})
    trainer = recipes.make_trainer(model, settings, schema)
    return trainer.fit(clicks, holdout=_HOLDOUT, out=out)


def _comparison(private: Any, reference: Any) -> str:
    named = {f"private, epsilon {_EPSILON}": private, "without privacy": reference}
    lines = [[name, f"{m['auc']:.3f}", f"{m['log_loss']:.3f}"] for name, m in named.items()]
    return columns([[f"{private['rows']:,} held-out synthetic rows", "AUC", "log loss"], *lines])

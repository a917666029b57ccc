"""`dpads demo`."""

import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dpads.commands import options
from dpads.commands.output import columns, emit, saved
from dpads.methods.catalog import Settings, make_model, make_trainer

if TYPE_CHECKING:
    from dpads.runs.released.ad_model import Run

log = logging.getLogger(__name__)

_EPSILON = 4
_HOLDOUT = 0.2
_DEFAULT = {"method": "hybrid-plus", "epsilon": _EPSILON}
_OTHERS: dict[str, Settings] = {
    "two-tower MLP beside it (--model mlp)": {**_DEFAULT, "model": "mlp"},
    "the paper's Hybrid (--method hybrid)": {**_DEFAULT, "method": "hybrid"},
    "linear, without privacy": {"method": "non-private"},
}
_ADVICE = (
    "Start with the linear model. Add towers for interactions of many ids, "
    "and use Hybrid to compare with the paper."
)


@click.command()
@click.option("--rows", type=click.IntRange(1000), default=100_000, show_default=True)
@click.option("--out", type=options.PATH, help="Keep the linear model's run in this folder.")
@options.as_json
def demo(rows: int, out: Path | None, as_json: bool) -> None:
    """Train the linear model, two towers and the paper's Hybrid on a generated click log."""
    from dpads.data.synth.ads import write_log
    from dpads.runs.checkpoint import disposable_run

    with tempfile.TemporaryDirectory() as folder:
        log.info(
            "This demo runs, on synthetic rows:\n"
            f"  dpads synth display-ads --rows {rows} --out clicks.tsv\n"
            f"  dpads train clicks.tsv --epsilon {_EPSILON} --holdout {_HOLDOUT} --out run"
        )
        clicks = Path(folder, "clicks.tsv")
        write_log("display-ads", clicks, rows)
        path = out or Path(folder, "run")
        with disposable_run(path):
            others = {name: _train(clicks, own) for name, own in _OTHERS.items() if not as_json}
            run = _train(clicks, _DEFAULT, path)
    result = {"run": str(path), "model": run.settings["model"], "metrics": run.metrics}
    emit(
        as_json,
        {**result, "privacy": run.privacy.to_dict()},
        run.privacy.summary(),
        _comparison({"linear (the default)": run, **others}),
        _ADVICE,
        saved(out, run.privacy) if out else "To train on your own log, see docs/tutorial.md.",
    )


def _train(clicks: Path, settings: Settings, out: Path | None = None) -> "Run":
    from dpads.data.schema import Schema

    log.info(f"Training with the method {settings['method']}.")
    schema = Schema.display_ads()
    trainer = make_trainer(make_model(schema, settings), settings, schema)
    return trainer.fit(clicks, holdout=_HOLDOUT, out=out)


def _comparison(runs: "dict[str, Run]") -> str:
    metrics = {name: run.metrics or {} for name, run in runs.items()}
    lines = [[name, f"{m['auc']:.3f}", f"{m['log_loss']:.3f}"] for name, m in metrics.items()]
    rows = next(iter(metrics.values()))["rows"]
    title = f"{rows:,} held-out synthetic rows, epsilon {_EPSILON}"
    return columns([[title, "AUC", "log loss"], *lines])

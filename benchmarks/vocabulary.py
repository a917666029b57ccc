"""What private discovery finds in real posts, and whether frequent ids help a federated ad model.

    python -m benchmarks.vocabulary words DATA
    python -m benchmarks.vocabulary ids DATA

Both use the defaults, and score on the tenth of the users that is held out.
"""

import math
from collections import Counter
from pathlib import Path

import click
import numpy as np

import dpads
from dpads.data import text
from dpads.data.users import is_held_out
from dpads.federated import AdsTask, FederatedSettings, FederatedTrainer
from dpads.federated.discovery import discover_ids, discover_words
from dpads.privacy.accounting.loss import gaussian_epsilon, gaussian_mu

DELTA = 1e-4

folder = click.argument("data", type=click.Path(exists=True, path_type=Path))
repeated = click.option("--repeats", default=3, show_default=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@folder
@repeated
def words(data: Path, repeats: int) -> None:
    """Checks each released word against the number of devices that really have it."""
    posts = data / "text" / "startups.jsonl.gz"
    books = data / "text" / "public"
    users = text.read_word_counts(posts)
    held = is_held_out(np.array(list(users), np.uint64), 0.1)
    devices: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for own, is_held in zip(users.values(), held, strict=True):
        if is_held:
            tokens.update(own)
        else:
            devices.update(own.keys())
    known = set(text.Vocabulary.from_public(text.read_public_text(books), 5000).tokens)
    unknown = sum(count for word, count in tokens.items() if word not in known)
    commonest = [word for word, _ in devices.most_common() if word not in known]
    click.echo(
        f"{(~held).sum():,} devices; {unknown / tokens.total():.1%} of held-out words unknown"
    )
    for epsilon in (1, 2, 4):
        for _ in range(repeats):
            run = discover_words(posts, books, epsilon=epsilon, delta=DELTA)
            owners = np.array([devices[word] for word in run.words])
            covered = sum(tokens[word] for word in run.words)
            exact = sum(tokens[word] for word in commonest[: owners.size])
            click.echo(
                f"epsilon {epsilon}: {(owners > 0).sum()} real and {(owners == 0).sum()} false, "
                f"the rarest on {owners.min()} devices; they cover {covered / unknown:.1%} of the "
                f"unknown words (as many by exact counts: {exact / unknown:.1%}), which leaves "
                f"{(unknown - covered) / tokens.total():.1%} unknown"
            )


@main.command()
@folder
@repeated
@click.option(
    "--epsilon", default=8.0, show_default=True, help="Of discovery and training together."
)
@click.option("--discovery-epsilon", default=2.0, show_default=True)
def ids(data: Path, repeats: int, epsilon: float, discovery_epsilon: float) -> None:
    """MovieLens towers at one total epsilon: hashed rows, more hashed rows, and discovered ids."""
    log = data / "logs" / "movielens" / "train.parquet"
    schema = dpads.Schema.load(log.with_name("schema.toml"))
    whole, part = (gaussian_mu(each, DELTA) for each in (epsilon, discovery_epsilon))
    rest = gaussian_epsilon(math.sqrt(whole**2 - part**2), DELTA)

    def train(name: str, task: AdsTask, epsilon: float, seed: int) -> None:
        settings = FederatedSettings(epsilon=epsilon, delta=DELTA)
        run = FederatedTrainer(task, settings, seed=seed).fit(log, verbose=False)
        scores = ", ".join(f"{key} {(run.metrics or {})[key]:.4f}" for key in ("auc", "log_loss"))
        click.echo(f"{name}: total epsilon {run.privacy.epsilon:.3f}, {scores}")

    for seed in range(repeats):
        found = discover_ids(log, schema, epsilon=discovery_epsilon, delta=DELTA, seed=seed)
        sizes = {name: len(own) for name, own in found.ids.items()}
        click.echo(f"found {sizes}, {found.metrics}")
        train(
            "discovered ids", AdsTask(dpads.TwoTowerMLP(schema), vocabulary_from=found), rest, seed
        )
        train("usual tables", AdsTask(dpads.TwoTowerMLP(schema)), epsilon, seed)
        train("4,096 buckets", AdsTask(dpads.TwoTowerMLP(schema, buckets=4096)), epsilon, seed)


if __name__ == "__main__":
    main()

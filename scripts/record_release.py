"""Records what this version stores and offers, for all later versions to be tested against.

    python -m scripts.record_release tests/stored/$(git rev-parse --short HEAD)

It writes a tiny synthetic instance of every stored format, then what each one answers. What the
folder already holds is kept, so an interrupted recording can be started again.
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pandas as pd

from dpads.runs import checkpoint
from tests.stored.interface import interface
from tests.stored.questions import command, question_for

FM = "--model fm --buckets 16 --embedding-dim 2"
MLP = "--buckets 16 --embedding-dim 2 --tower-units 4 --common-units 4"
SHORT = "--epsilon 8 --rounds 4 --clients-per-round 10"
SHOP = "data/shop.parquet --schema data/shop.toml"
LABELS = "data/shop.parquet --schema data/labels.toml"
SHOP_COLUMNS = """\
shown = { kind = "time", role = "public" }
site = { kind = "categorical", role = "public" }
words = { kind = "tokens", role = "public", max_tokens = 3 }
days = { kind = "numeric", role = "public" }
device = "categorical"
interests = { kind = "tokens", max_tokens = 2 }
age = "numeric"
"""
SHOP_LABELS = """\
sale = { kind = "label", given = "click" }
value = { kind = "label", type = "value", max = 50, given = "sale" }
visits = { kind = "label", type = "count", max = 8, exposure = "days" }
w = { kind = "weight", max = 2 }
"""
BUDGETS = {
    "budget": "--epsilon 8 --delta 1e-6",
    "weekly-budget": "--epsilon 4 --delta 1e-6 --runs 2",
    "later-budget": "--epsilon 8 --delta 1e-6",
}
FINISHED = {
    "default-crosses": f"train {SHOP} --epsilon 8",
    "default-users": f"train {SHOP} --epsilon 8 --user-column uid --max-rows-per-user 4",
    "default-labels": f"train {LABELS} --epsilon 8",
    "default-towers": f"train {SHOP} {MLP} --epsilon 8 --epochs 2",
    "default-non-private": f"train {SHOP} --method non-private",
    "default-crosses.saved-model": "export default-crosses",
    "default-crosses.tflite": "export default-crosses --format tflite",
    "week-1": "train data/week-1.parquet --schema data/shop.toml --budget weekly-budget",
    "week-2": "train data/week-2.parquet --schema data/shop.toml --budget weekly-budget "
    "--init-from week-1",
    "by-period": f"train {SHOP} --epsilon 8 --user-column uid --period 7d",
    "words": "federated vocabulary data/slang.jsonl --public-text data/public.txt --epsilon 8",
    "shop-store": f"prepare {LABELS}",
    "budgeted-sweep": f"sweep {SHOP} --epsilon 1,4 --budget later-budget",
    "ads-fm": f"train data/log.tsv {FM} --epsilon 2 --user-column uid",
    "ads-mlp": f"train data/clicks.tsv {MLP} --epsilon 4",
    "ads-retrained": "train data/log.tsv --init-from ads-fm --epsilon 1 --user-column uid",
    "ads-evaluated": "evaluate ads-mlp data/clicks.tsv --epsilon 1",
    "ads-tuned": "tune data/log.tsv --model fm --buckets 16,32 --epsilon 4 --unit row "
    "--budget budget",
    "apps": f"federated apps data/apps.parquet {SHORT}",
    "federated-ads": f"federated ads data/log.tsv {FM} {SHORT}",
    "gboard": f"federated gboard data/posts.jsonl --public-text data/public.txt {SHORT}",
    "personalized": f"federated personalized data/digits.npz {SHORT}",
    "ads-fm.saved-model": "export ads-fm",
    "ads-mlp.tflite": "export ads-mlp --format tflite",
    "apps.tflite": "export apps --format tflite",
    "store": "prepare data/log.tsv",
    "sweep": f"sweep data/log.tsv {FM} --method rr --epsilon 1,4 --epochs 1",
    "federated-sweep": "federated sweep apps data/apps.parquet --mechanism tree "
    "--noise-multiplier 0.5 --rounds 2 --clients-per-round 10",
}
TWO_PHASES = "--epsilon 4 --split 0.25 --label-epochs 2 --epochs 2"
# Each with the number of checkpoints after which it is stopped.
INTERRUPTED = {
    "interrupted-default": (f"train {SHOP} --epsilon 2 --holdout 0.2 --budget later-budget", 1),
    "interrupted-default-fitted": (f"train {SHOP} --epsilon 4 --user-column uid", 2),
    "interrupted-default-towers": (f"train {SHOP} {MLP} --epsilon 4 --epochs 2 --holdout 0.2", 8),
    "interrupted-ads": (f"train data/log.tsv {FM} {TWO_PHASES}", 8),
    "interrupted-apps": (f"federated apps data/apps.parquet --mechanism tree {SHORT}", 3),
    "interrupted-personalized": (
        f"federated personalized data/digits.npz --algorithm ppsgd {SHORT} --population 30",
        3,
    ),
    "interrupted-seeded-ads": (
        f"train data/log.tsv {MLP} {TWO_PHASES} --seed 7",
        30,
    ),
    "interrupted-seeded-apps": (f"federated apps data/apps.parquet {SHORT} --seed 7", 3),
    "interrupted-seeded-federated-ads": (
        f"federated ads data/log.tsv {FM} {SHORT} --mechanism gaussian --max-examples 2 "
        "--local-batch-size 1 --seed 7",
        3,
    ),
}
SEEDED = {
    "seeded-hybrid": f"train data/log.tsv {MLP} --method hybrid {TWO_PHASES} --unit row --seed 7",
    "seeded-users": f"train data/log.tsv {FM} --method dp-sgd --epsilon 4 --user-column uid "
    "--seed 7",
}
CAMPAIGN = (
    "--init-from apps --init-data public --epsilon 600 --rounds 1 --min-cohort 2 --fine-tune top "
    "--out campaign"
)


def write_data() -> None:
    for name, rows, file in [
        ("display-ads", 400, "clicks.tsv"),
        ("display-ads", 8, "clicks-probe.tsv"),
        ("attribution", 400, "log.tsv"),
        ("attribution", 8, "log-probe.tsv"),
        ("apps", 300, "apps.parquet"),
        ("apps", 8, "apps-probe.jsonl"),
    ]:
        command(f"synth {name} --rows {rows} --seed {rows} --out data/{file}")
    command("synth apps --rows 12 --requests-per-user 12 --out data/phone.jsonl")
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (150, 16, 16), np.uint8)
    np.savez(
        "data/digits.npz", images=images, labels=np.arange(150) % 10, writer=np.arange(150) // 5
    )
    words = [("we", "you", "they"), ("see", "like"), ("a", "the"), ("cat", "road", "book")]
    lines = [" ".join(rng.choice(choices) for choices in words) + "." for _ in range(240)]
    Path("data/public.txt").write_text("\n".join(lines[120:]))
    posts = (json.dumps({"user": f"u{n // 2}", "text": line}) for n, line in enumerate(lines[:120]))
    Path("data/posts.jsonl").write_text("\n".join(posts))
    slang = (json.dumps({"user": f"u{n}", "text": "we see a zorb."}) for n in range(200))
    Path("data/slang.jsonl").write_text("\n".join(slang))
    write_shop(rng)


def write_shop(rng: np.random.Generator, rows: int = 3000) -> None:
    """A log of two weeks with every kind of column, whose clicks need a cross."""
    site = rng.integers(0, 4, rows)
    device = rng.integers(0, 2, rows)
    days = rng.integers(1, 9, rows) / 2
    age = rng.integers(18, 80, rows)
    words = [" ".join(rng.choice(["red", "hat", "shoe"], n)) for n in rng.integers(0, 4, rows)]
    logits = 4 * (site % 2 == device) + 0.3 * site + 0.7 * device + (age > 40) - 3.5
    logits += ["red" in each for each in words]
    click = rng.binomial(1, 1 / (1 + np.exp(-logits)))
    sale = click * rng.binomial(1, 0.2 + 0.15 * site)
    shop = pd.DataFrame(
        {
            "shown": 1_700_000_000 + 400 * np.arange(rows),
            "uid": rng.integers(0, rows // 3, rows),
            "site": [f"s{each}" for each in site],
            "words": words,
            "days": days,
            "device": np.array(["phone", "desk"])[device],
            "interests": rng.choice(["", "cars", "cars art", "art"], rows),
            "age": age.astype(float),
            "click": click,
            "sale": sale,
            "value": sale * (5.0 + 10 * site),
            "visits": rng.poisson(days * (0.2 + 0.5 * device)),
            "w": 1.0 + site % 2,
        }
    )
    shop.to_parquet("data/shop.parquet", compression="zstd")
    shop[: rows // 2].to_parquet("data/week-1.parquet", compression="zstd")
    shop[rows // 2 :].to_parquet("data/week-2.parquet", compression="zstd")
    unusual = shop[:4].assign(
        site=["new", None, "s1", "s2"],
        words=["new red", None, "hat hat hat hat", ""],
        days=[1e6, None, 0.01, 2.25],
        device=["tv", "desk", None, "phone"],
        age=[-5000, 1e12, None, 1e-4],
    )
    pd.concat([shop[4:12], unusual]).to_csv("data/shop-probe.csv", index=False)
    Path("data/shop.toml").write_text(f'[columns]\nclick = "label"\n{SHOP_COLUMNS}')
    Path("data/labels.toml").write_text(f'[columns]\nclick = "label"\n{SHOP_LABELS}{SHOP_COLUMNS}')


def interrupt(line: str, checkpoints: int) -> None:
    save, saved = checkpoint.OpenRun.save, []

    def save_and_stop(run: checkpoint.OpenRun, state: checkpoint.Checkpoint) -> None:
        saved.append(save(run, state))
        if len(saved) == checkpoints:
            raise SystemExit(1)

    with mock.patch.object(checkpoint.OpenRun, "save", save_and_stop), suppress(AssertionError):
        command(line)
    if len(saved) != checkpoints:
        raise click.ClickException(f"{line} ended after {len(saved)} checkpoints.")


def write_deployment() -> None:
    """Runs a campaign on three devices, and keeps the server's requests for its sums."""
    from dpads.deploy import fleet
    from dpads.deploy.directory import Directory
    from dpads.deploy.identity import Identity

    folder = Path("deployment")
    command(f"enroll {folder} --devices 3")
    for device in (folder / "devices").iterdir():
        (device / "policy.toml").write_text("epsilon = 1000\nmin_cohort = 2\nanswer_seconds = 0\n")
        command(f"device {device} --learning on --add data/phone.jsonl")
    fleet.run_fleet(folder, fleet.devices_of(folder), CAMPAIGN.split())
    for log in [*folder.glob("*/out.json"), *folder.glob("*/log.txt")]:
        log.unlink()
    Path("campaign.command").write_text(f"serve {folder}/server --deployment {folder} {CAMPAIGN}\n")
    server, key = Identity.load(folder / "server/key"), Directory.read(folder).aggregators[0].key
    seals = sqlite3.connect(folder / "aggregator-1/rounds.sqlite").execute(
        "SELECT digest, seal FROM rounds"
    )
    requests = {
        f"/v1/{digest}/answer": server.sign(f"{digest}/answer {key}", seal).hex()
        for digest, seal in seals
    }
    write_json(Path("aggregator.requests.json"), requests)


def write_instances() -> None:
    if not Path("data").exists():
        write_data()
    for name, limit in BUDGETS.items():
        if not Path(name).exists():
            command(f"budget init {name} {limit}")
    lines = FINISHED | SEEDED | {name: line for name, (line, _) in INTERRUPTED.items()}
    for name, settings in lines.items():
        line = f"{settings} --out {name}"
        if Path(name).exists():
            continue
        if name in INTERRUPTED:
            interrupt(f"{line} --checkpoint-every 0", INTERRUPTED[name][1])
        elif name in FINISHED:
            command(line)
        if name not in FINISHED or name.endswith("sweep"):
            Path(f"{name}.command").write_text(f"{line}\n")
    if not Path("deployment").exists():
        write_deployment()


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, resolve_path=True))
def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with chdir(folder):
        write_instances()
    if not (folder / "interface.json").exists():
        write_json(folder / "interface.json", interface())
    others = ("campaign", "aggregator", "devices", "budget", "weekly-budget")
    for name in (*FINISHED, *INTERRUPTED, *SEEDED, *others):
        if not (answers := folder / f"{name}.answers.json").exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                shutil.copytree(folder, scratch, dirs_exist_ok=True)
                write_json(answers, question_for(name)(name))
            click.echo(f"Recorded {name}.")


if __name__ == "__main__":
    main()

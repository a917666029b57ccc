"""FedDPA beside its baselines at a true device-level epsilon: table, ablation and curves.

    python federated/feddpa.py mnist_writers.npz --out study [--dirichlet 0.3]

Every method has the same rounds, cohort and local steps, and picks its learning rate and then its
clip norm from the same candidates, on a validation part of the training images. Finished runs are
kept in OUT/runs.json, so the study can be stopped and started again.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

from dpads import federated as fed
from dpads.files import staged, write_json

EPSILONS, TUNING_EPSILON = (2, 4, 8, 16), 8
RATES, CLIP_NORMS = (0.1, 0.3, 0.6), (0.5, 1.0, 2.0)
METHODS = {
    "local only": lambda rate, clip: fed.LocalOnly(rate),
    "DP-FedAvg": lambda rate, clip: fed.LocalSGD(rate),
    "BLUR+LUS": fed.BlurLus,
    "PPSGD": lambda rate, clip: fed.PPSGD(rate),
    "DP-FedSAM": lambda rate, clip: fed.FedSAM(rate),
    "FedDPA": fed.FedDPA,
}
ABLATION = {  # With FedDPA's tuned settings, at the tuning epsilon alone.
    "FedDPA, Fisher only": lambda rate, clip: fed.FedDPA(rate, clip, constraint=False),
    "FedDPA, constraint only": lambda rate, clip: fed.FedDPA(rate, clip, fisher=False),
}


@dataclass
class Study:
    images: Any
    splits: dict[str, tuple[fed.Population, fed.Population]]
    rounds: int
    cohort: int
    log: Path

    def run(
        self, split: str, method: str, epsilon: float, setting: tuple[float, float], seed: int
    ) -> dict[str, Any]:
        """One run's accuracy, curve and accounted epsilon, from the log if it is there."""
        privacy: dict[str, Any] = {
            "mechanism": "gaussian",
            "epsilon": epsilon,
            "clip_norm": setting[1],
        }
        if method == "local only":
            privacy, epsilon = {"mechanism": "none", "sampling": "poisson"}, 0
            setting = (setting[0], 0)
        done = json.loads(self.log.read_text()) if self.log.exists() else {}
        key = repr((split, method, epsilon, setting, seed, self.rounds, self.cohort))
        if key not in done:
            train, held_out = self.splits[split]
            tf.keras.backend.clear_session()
            model = fed.make_cnn(self.images.images.shape[1:], self.images.classes)
            plan = fed.RoundPlan.create(len(train), self.rounds, self.cohort, **privacy)
            client, server = (
                (METHODS | ABLATION)[method](*setting),
                fed.server_optimizer("sgd", 1.0, 0.5),
            )
            rounds = fed.Rounds(fed.ImageTask(model), train, plan, client=client, server=server)
            plotted = (split, seed) == ("test", 0) and epsilon in (0, TUNING_EPSILON)
            every = max(self.rounds // 5, 1) if plotted else self.rounds
            history = fed.simulate(
                rounds,
                evaluate=fed.PersonalScorer(rounds, held_out),
                evaluate_every=every,
                verbose=False,
            )
            curve = {row["round"]: row["accuracy"] for row in history.rounds if "accuracy" in row}
            done[key] = {
                "accuracy": curve[self.rounds],
                "curve": list(curve.items()),
                "epsilon": rounds.statement().epsilon,
            }
            if method == "DP-FedAvg":
                done[key]["fine-tuned"] = fed.PersonalScorer(rounds, held_out, client)()["accuracy"]
            with staged(self.log) as draft:
                write_json(draft, done)
            click.echo(f"{key}: {done[key]['accuracy']:.4f}", err=True)
        return done[key]

    def tune(self, method: str) -> tuple[float, float]:
        def score(setting: tuple[float, float]) -> float:
            return self.run("validation", method, TUNING_EPSILON, setting, 0)["accuracy"]

        rate, _ = max(((rate, 1.0) for rate in RATES), key=score)
        return max(((rate, clip) for clip in CLIP_NORMS), key=score)


def spread(runs: list[dict[str, Any]], name: str) -> str:
    scores = [100 * run[name] for run in runs]
    return f"{np.mean(scores):.1f} ± {np.std(scores):.1f}" if runs else ""


@click.command(help=__doc__)
@click.argument("data")
@click.option("--out", type=Path, required=True, help="A folder for this data and partition alone.")
@click.option("--dirichlet", type=float, help="Deal by label skew, not by writer.")
@click.option("--rounds", default=50)
@click.option("--clients-per-round", default=100)
@click.option("--repeats", default=3)
def main(
    data: str, out: Path, dirichlet: float | None, rounds: int, clients_per_round: int, repeats: int
) -> None:
    images = fed.read_images(data)
    train, test = fed.image_devices(images, 0.2, dirichlet)
    splits = {"test": (train, test), "validation": train.split(0.2)}
    study = Study(images, splits, rounds, clients_per_round, out / "runs.json")
    tuned = {method: study.tune(method) for method in METHODS}
    tuned |= dict.fromkeys(ABLATION, tuned["FedDPA"])

    print("| method | rate, clip | " + " | ".join(f"ε {e}" for e in EPSILONS) + " |")
    print("|---" * (2 + len(EPSILONS)) + "|")
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for method, setting in tuned.items():
        runs = {
            epsilon: [study.run("test", method, epsilon, setting, i) for i in range(repeats)]
            for epsilon in ([TUNING_EPSILON] if method in ABLATION else EPSILONS)
        }
        for figure_name, suffix in (("accuracy", ""), ("fine-tuned", ", then fine-tuned")):
            if figure_name in runs[TUNING_EPSILON][0]:
                cells = " | ".join(spread(runs.get(e, []), figure_name) for e in EPSILONS)
                print(f"| {method}{suffix} | {setting[0]}, {setting[1]} | {cells} |", flush=True)
        axes.plot(
            *zip(*runs[TUNING_EPSILON][0]["curve"], strict=True),
            marker=".",
            label=method,
        )
    axes.set(
        title=f"Accuracy on each device's held-out images, ε {TUNING_EPSILON}",
        xlabel="round",
        ylabel="accuracy",
    )
    axes.legend(ncols=2)
    figure.savefig(out / "curves.png")


if __name__ == "__main__":
    main()

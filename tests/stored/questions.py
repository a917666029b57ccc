"""What is asked of each stored instance, when a release is recorded and in every later test.

A question runs in a scratch copy of a release's folder, and uses the public interface alone.
"""

import hashlib
import json
import os
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import tensorflow as tf
from click.testing import CliRunner

import dpads
from dpads.commands import main

PROBES = {"display-ads": "data/clicks-probe.tsv", "attribution": "data/log-probe.tsv"}
SHOP_PROBE = "data/shop-probe.csv"


def command(line):
    """Runs a dpads command, and returns its JSON."""
    result = CliRunner().invoke(main, [*shlex.split(line), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def stored_command(name):
    return Path(f"{name}.command").read_text().strip()


def guarantee(privacy):
    return {name: privacy[name] for name in ("epsilon", "delta", "unit", "adjacency")}


def predictions(run, data):
    command(f"predict {run} {data} --out predictions.csv")
    return pd.read_csv("predictions.csv").to_dict("records")


def of_release(name):
    loaded = dpads.load(name)
    answers = {
        "kind": type(loaded).__name__,
        "privacy": guarantee(loaded.privacy.to_dict()),
        "verified": command(f"verify {name}")["verified"],
    }
    if isinstance(loaded, dpads.Run):
        answers["predictions"] = predictions(name, PROBES.get(loaded.schema.name, SHOP_PROBE))
    elif isinstance(loaded, dpads.AppModel):
        answers["predictions"] = predictions(name, "data/apps-probe.jsonl")
    elif isinstance(loaded, dpads.ImageModel):
        answers["logits"] = loaded.model(np.load("data/digits.npz")["images"][:3]).numpy().tolist()
        answers["metrics"] = loaded.evaluate("data/digits.npz")
    else:
        answers["suggest"] = loaded.suggest("we")
        answers["complete"] = loaded.complete("we", 2)
        answers["rescore"] = loaded.rescore("we see", ["a cat", "cat a"])
        answers["metrics"] = loaded.evaluate("data/posts.jsonl")
    return answers


def of_lineage(name):
    """A stored run as a parent. The totals are upper bounds, which a later release may lower."""
    child = command(f"train data/log.tsv --init-from {name} --user-column uid --epsilon 0.5 "
                    "--epochs 1 --out child")  # fmt: skip
    totals = {
        "child": child["privacy"]["epsilon"],
        "with its parent": command(f"account runs ads-fm {name}")["epsilon"],
        "all three": command(f"account runs ads-fm {name} child")["epsilon"],
    }
    return {**of_release(name), "at most": totals}


def of_default(name):
    """A release of the default method: with and without sensitive columns, and as a parent."""
    answers = of_release(name)
    answers["public only"] = predictions(name, f"{SHOP_PROBE} --public-only")
    answers["metrics"] = command(f"evaluate {name} data/week-2.parquet")["metrics"]
    command(f"report {name} --out card.html")
    if answers["privacy"]["epsilon"] is not None:
        unit = "--user-column uid" if name == "default-users" else ""
        child = command(f"train data/shop.parquet --init-from {name} {unit} --epsilon 1 --out new")
        answers["at most"] = {"child": child["privacy"]["epsilon"]}
    return answers


def of_vocabulary(name):
    rounds = "--epsilon 4 --rounds 1 --clients-per-round 10"
    keyboard = command(
        f"federated gboard data/slang.jsonl --public-text data/public.txt --vocabulary-from {name} "
        f"{rounds} --out keyboard"
    )
    return {
        "privacy": guarantee(dpads.load(name).privacy.to_dict()),
        "verified": command(f"verify {name}")["verified"],
        "tokens": Path("keyboard/release/vocabulary.txt").read_text().split(),
        "at most": {"keyboard": keyboard["privacy"]["epsilon"]},
    }


def of_interrupted(name):
    # Checkpoints of 06e364e draw the devices' examples in as many packs as there are cores.
    with mock.patch.object(os, "cpu_count", lambda: 2):
        printed = command(f"{stored_command(name)} --resume")
    return {**of_release(name), "printed": guarantee(printed["privacy"])}


def of_seeded(name):
    """A seeded command run afresh. If its key is as recorded, its weights must be too."""
    line = stored_command(name)  # The row was the default once, and this is the upgrade step.
    command(line if "--user-column" in line or "--unit" in line else f"{line} --unit row")
    with np.load(f"{name}/private/checkpoint.npz") as stored:
        key = json.loads(stored["header"].tobytes())["secret"]
    return {**of_release(name), "key": key}


def of_export(name):
    run, format = name.split(".")
    command(f"export {run} --format {format} --out again")
    ask = _of_tflite if format == "tflite" else _of_saved_model
    return {"stored": ask(name), "exported again": ask("again")}


def _of_saved_model(path):
    model = tf.saved_model.load(path)
    by_columns = model.signatures["serving_default"]
    if "site" in by_columns.structured_input_signature[1]:
        row = pd.read_csv(SHOP_PROBE, dtype=str).fillna({"site": "", "words": "", "device": ""})
        row = row.fillna({"interests": ""})
    else:
        row = pd.read_csv("data/log-probe.tsv", sep="\t", dtype=str)
    inputs = {
        name: tf.constant(row[name] if spec.dtype == tf.string else row[name].astype("float32"))
        for name, spec in by_columns.structured_input_signature[1].items()
    }
    empty = tf.constant([tf.train.Example().SerializeToString()])
    return {
        "inputs": sorted(inputs),
        "serving_default": by_columns(**inputs)["probability"].numpy().tolist(),
        "examples": model.signatures["examples"](examples=empty)["probability"].numpy().tolist(),
        "privacy": guarantee(json.loads(Path(path, "assets.extra/privacy.json").read_text())),
    }


def _of_tflite(path):
    runner = tf.lite.Interpreter(path).get_signature_runner()
    inputs = {}
    for name, details in runner.get_input_details().items():
        shape = [2 if size < 0 else size for size in details["shape_signature"]]
        inputs[name] = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 5
    if "present" in inputs:
        inputs["present"][:] = 1
    return {name: values.tolist() for name, values in runner(**inputs).items()}


def of_store(name):
    summary = command(f"inspect {name}")
    run = "default-labels" if name == "shop-store" else "ads-fm"
    return {
        "summary": {"rows": summary["rows"], "digest": summary["digest"]},
        "predictions": predictions(run, name)[:8],
        "metrics": command(f"evaluate {run} {name}")["metrics"],
    }


def of_sweep(name):
    """The finished sweep again, which trains nothing, and then with one more budget."""
    line = stored_command(name)
    again = command(line)
    longer = command(line.replace("--epsilon 1,4", "--epsilon 1,2,4").replace("0.5", "0.5,2"))
    return {
        "runs": again["runs"],
        "runs of the longer sweep": len(longer["runs"]),
        "at most": {"again": again["privacy"]["epsilon"], "longer": longer["privacy"]["epsilon"]},
    }


def of_campaign(name):
    printed = command(f"{stored_command(name)} --resume")
    figures = {key: printed[key] for key in ("feasibility", "rounds_trained", "metrics")}
    return {**of_release(name), **figures, "printed": guarantee(printed["privacy"])}


def of_aggregator(name):
    """The server's requests for sums once more. New noise would give other answers."""
    from dpads.deploy.aggregator import Aggregator
    from dpads.deploy.directory import Directory

    party = Aggregator(Path("deployment/aggregator-0"), Directory.read(Path("deployment")))
    client, answers = party.app().test_client(), {}
    for path, body in json.loads(Path(f"{name}.requests.json").read_text()).items():
        response = client.post(path, data=bytes.fromhex(body))
        assert response.status_code == 200, response.text
        answers[path] = hashlib.sha256(response.data).hexdigest()
    return answers


def of_devices(name):
    folders = sorted(Path("deployment", name).iterdir())
    return {
        "summaries": [command(f"device {folder}") for folder in folders],
        "after adding them again": command(f"device {folders[0]} --add data/phone.jsonl"),
        "after erasing": command(f"device {folders[0]} --erase"),
    }


def of_budget(name):
    shown = command(f"budget show {name}")
    command(f"train data/log.tsv --epsilon 1 --budget {name} --out charged")
    totals = {"before": shown["spent"], "after": command(f"budget show {name}")["spent"]}
    return {"entries": shown["entries"], "at most": totals}


def of_weekly_budget(name):
    """Each week has had one of its two planned runs, so each has room for just one more."""
    shown = command(f"budget show {name}")
    admitted = []
    for number, week in enumerate((1, 2, 2)):
        line = f"train data/week-{week}.parquet --schema data/shop.toml --budget {name}"
        admitted.append(CliRunner().invoke(main, f"{line} --out more-{number}").exit_code == 0)
    totals = {"before": shown["spent"], "after": command(f"budget show {name}")["spent"]}
    return {"entries": shown["entries"], "admitted": admitted, "at most": totals}


def question_for(name):
    if name.startswith("interrupted-"):
        return of_interrupted
    if name.startswith("seeded-"):
        return of_seeded
    if name.endswith((".tflite", ".saved-model")):
        return of_export
    if name.endswith("sweep"):
        return of_sweep
    if name.startswith("default-"):
        return of_default
    others = {
        "words": of_vocabulary,
        "shop-store": of_store,
        "weekly-budget": of_weekly_budget,
        "ads-retrained": of_lineage,
        "store": of_store,
        "budget": of_budget,
        "campaign": of_campaign,
        "aggregator": of_aggregator,
        "devices": of_devices,
    }
    return others.get(name, of_release)

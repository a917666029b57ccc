"""`dpads audit` and `dpads verify`. Each exits 1 if the claim does not stand."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dpads.commands import options
from dpads.commands.output import emit, table
from dpads.errors import InputError, require_between, require_positive
from dpads.files import require_unused

if TYPE_CHECKING:
    from dpads.audit.bounds import Audit, Finding

log = logging.getLogger(__name__)

# Each target, with the most canaries that it takes.
_OF_ROWS = ("hybrid-plus", "towers", "dp-sgd", "rr", "hybrid", "users", "periods", "values")
_TARGETS = {
    **dict.fromkeys(_OF_ROWS, 4_000_000),
    "tuning": 1_000_000,
    "evaluation": 1_000_000,
    "vocabulary": 10_000,
    "federated": 20_000,
    "exposure": 20_000,
}


@click.command()
@click.argument("target", type=click.Choice(list(_TARGETS)))
@click.option(
    "--epsilon", type=options.Numbers(float), help="The claims.  [default: 4, or 1 for exposure]"
)
@click.option(
    "--mechanism",
    type=click.Choice(["tree", "blt", "gaussian"]),
    default="tree",
    show_default=True,
    help="For federated and exposure.",
)
@click.option(
    "--method",
    type=click.Choice(["hybrid-plus", "towers", "dp-sgd", "rr"]),
    default="hybrid-plus",
    show_default=True,
    help="For users and values.",
)
@click.option("--canaries", type=click.IntRange(200), help="[default: by target]")
@click.option("--plot", type=options.PATH, help="Also draw the result into this image file.")
@click.option("--seed", type=int, help="Repeat an audit exactly.")
@options.as_json
def audit(
    target: str,
    epsilon: tuple[float, ...] | None,
    mechanism: str,
    method: str,
    canaries: int | None,
    plot: Path | None,
    seed: int | None,
    as_json: bool,
) -> None:
    """Test a claimed epsilon by an attack on planted canaries. It exits 1 if that refutes it."""
    from dpads.audit.bounds import LEVEL, Audit, require_image, save_plot, text_plot, verdict

    if epsilon is None:
        epsilon = (1.0 if target == "exposure" else 4.0,)
    if not epsilon:
        raise InputError("Give at least one --epsilon.")
    for claim in epsilon:
        if claim != math.inf or target != "exposure":
            require_positive("epsilon", claim)
    require_between("Here, --canaries", canaries or 200, 200, _TARGETS[target])
    if target not in ("federated", "exposure"):
        options.refuse_given(["mechanism"], f"the audit of {target}")
    if target not in ("users", "values"):
        options.refuse_given(["method"], f"the audit of {target}")
        method = target
    if plot:
        require_image(plot)
        require_unused(plot)

    level = LEVEL / len(epsilon)
    found = {}
    for claim in sorted(set(epsilon)):  # The smallest needs most rows, so is refused first.
        log.info(f"Auditing {target} at epsilon {claim:g}.")
        by_user = target in ("users", "periods")
        asked = Audit(
            claim, level, canaries, seed, by_user, target == "values", target == "periods"
        )
        found[claim] = _run(method, mechanism, asked)
    findings = [found[claim] for claim in epsilon]
    if plot:
        save_plot(findings, f"dpads audit {target}", plot)
    results = [each.to_dict() for each in findings]
    refuted = any(each.refuted for each in findings)
    result = results[0] if len(results) == 1 else {"audits": results, "refuted": refuted}
    emit(as_json, result, *map(table, results), text_plot(findings), verdict(findings))
    click.get_current_context().exit(refuted)


def _run(target: str, mechanism: str, asked: "Audit") -> "Finding":
    from dpads.audit import central, federated, sums

    audits: dict[str, Callable[[Audit], Finding]] = {
        "hybrid-plus": sums.audit_linear,
        "periods": sums.audit_periods,
        "towers": partial(central.audit_central, "hybrid-plus"),
        "tuning": sums.audit_tuning,
        "evaluation": sums.audit_evaluation,
        "vocabulary": sums.audit_vocabulary,
        "federated": partial(federated.audit_federated, mechanism),
        "exposure": partial(federated.audit_exposure, mechanism),
    }
    return audits.get(target, partial(central.audit_central, target))(asked)


@click.command()
@options.run
@options.as_json
def verify(run: Path, as_json: bool) -> None:
    """Recompute a release's guarantee, and check its files. It needs no data."""
    from dpads.audit import verify as checks
    from dpads.runs.folder import Release, file_digest

    release = Release.open(run)
    problems = checks.verify(run)
    passed = not any(problems.values())
    lines = {"folder": str(release.path)}
    lines |= {name: " ".join(found) or "ok" for name, found in problems.items()}
    if release.hashes is None:
        lines["hashes"] = "none to check: this release records none"
    told = [p for p in release.privacy.phases if "added_by" in p]
    if told:
        who = " and ".join(dict.fromkeys(phase["added_by"] for phase in told))
        lines["not checked"] = f"that the noise of {who} has the epsilon which dpads was told"
    lines["release.json SHA-256"] = digest = file_digest(release.path / "release.json")
    result = {"verified": passed, "problems": problems, "has_hashes": release.hashes is not None}
    result |= {"sha256": digest, "privacy": release.privacy.to_dict()}
    emit(as_json, result, table(lines), release.privacy.headline if passed else "NOT VERIFIED.")
    click.get_current_context().exit(not passed)

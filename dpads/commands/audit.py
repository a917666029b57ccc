"""`dpads audit` and `dpads verify`. Each exits 1 if the claim does not stand."""

import logging
import math
from pathlib import Path

import click

from dpads.commands import options
from dpads.commands.output import emit, table
from dpads.errors import InputError, require_between, require_positive
from dpads.files import require_unused

log = logging.getLogger(__name__)


@click.command()
@click.argument("target", type=click.Choice(["rr", "dp-sgd", "hybrid", "federated", "exposure"]))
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
@click.option("--canaries", type=click.IntRange(200, 4_000_000), help="[default: by target]")
@click.option("--plot", type=options.PATH, help="Also draw the result into this image file.")
@click.option("--seed", type=int, help="Repeat an audit exactly.")
@options.as_json
def audit(
    target: str,
    epsilon: tuple[float, ...] | None,
    mechanism: str,
    canaries: int | None,
    plot: Path | None,
    seed: int | None,
    as_json: bool,
) -> None:
    """Train on planted canaries, and measure how well they can be told apart."""
    from dpads.audit.bounds import LEVEL, Finding, verdict
    from dpads.audit.plot import require_image, save_plot, text_plot

    if epsilon is None:
        epsilon = (1.0 if target == "exposure" else 4.0,)
    if not epsilon:
        raise InputError("Give at least one --epsilon.")
    for claim in epsilon:
        if claim != math.inf or target != "exposure":
            require_positive("epsilon", claim)
    if target in ("federated", "exposure"):
        require_between("Here, --canaries", canaries or 200, 200, 20_000)
    else:
        options.refuse_given(["mechanism"], f"the audit of {target}")
    if plot:
        require_image(plot)
        require_unused(plot)

    def run(claim: float, level: float) -> Finding:
        log.info(f"Auditing {target} at epsilon {claim:g}.")
        if target == "federated":
            from dpads.audit.federated import audit_federated

            return audit_federated(mechanism, claim, canaries, seed)
        if target == "exposure":
            from dpads.audit.exposure import audit_exposure

            return audit_exposure(mechanism, claim, level, canaries, seed)
        from dpads.audit.central import audit_central

        return audit_central(target, claim, level, canaries, seed)

    findings = [run(claim, LEVEL / len(epsilon)) for claim in epsilon]
    if plot:
        save_plot(findings, f"dpads audit {target}", plot)
    results, refuted = [each.to_dict() for each in findings], any(each.refuted for each in findings)
    result = results[0] if len(results) == 1 else {"audits": results, "refuted": refuted}
    emit(as_json, result, *map(table, results), text_plot(findings), verdict(findings))
    click.get_current_context().exit(refuted)


@click.command()
@options.run
@options.as_json
def verify(run: Path, as_json: bool) -> None:
    """Recompute a release's guarantee, and check its files. It needs no data."""
    from dpads.audit import verify as checks
    from dpads.runs.folder import Release, file_digest

    release, problems = Release.open(run), checks.verify(run)
    passed = not any(problems.values())
    lines = {"folder": str(release.path)}
    lines |= {name: " ".join(found) or "ok" for name, found in problems.items()}
    if release.hashes is None:
        lines["hashes"] = "none to check: this release records none"
    lines["release.json SHA-256"] = digest = file_digest(release.path / "release.json")
    result = {"verified": passed, "problems": problems, "has_hashes": release.hashes is not None}
    result |= {"sha256": digest, "privacy": release.privacy.to_dict()}
    emit(as_json, result, table(lines), release.privacy.headline if passed else "NOT VERIFIED.")
    click.get_current_context().exit(not passed)

"""Chooses how epsilon is split between the phases, from public facts alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Facts:
    """`warm` says that the model has been trained; `wants_*`, that a phase was given settings."""

    units: int
    epsilon: float
    labels_a_unit: int
    public_columns: int
    sensitive_columns: int
    parameters: int
    weighted: bool
    warm: bool = False
    wants_labels: bool = False
    wants_sgd: bool = False


def choose_split(facts: Facts) -> tuple[float, str]:
    """The labels' share of epsilon, and the reason for it."""
    return 0.5 * facts.wants_labels, "provisional"

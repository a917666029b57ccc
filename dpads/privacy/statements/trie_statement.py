"""The words of a discovered vocabulary's privacy statement."""

from collections.abc import Sequence

from dpads.privacy.accounting.gaussian import TrieSums
from dpads.privacy.accounting.ledger import Ledger
from dpads.privacy.statements.statement import Statement, round_up


def trie_statement(event: TrieSums, *, seeded: bool, assumptions: Sequence[str]) -> Statement:
    """Has the fields of a federated run's statement."""
    return Statement.of(
        Ledger(event.adjacency, (event,)),
        unit="device",
        scope={
            "setting": "central differential privacy, with an honest but curious server.",
            "data_accesses_covered": "all well-behaved devices in this one discovery.",
            "final_mechanism_output": "the vocabulary and its noisy counts are released; the "
            "prefixes of every round, as sent to devices, are protected too.",
            "unit_of_privacy": "one device, with any amount of data on it.",
            "adjacency_definition": "one device is absent, or its votes are replaced by zeros in "
            "every round. The sums are the same either way.",
            "type_of_accounting": "Gaussian differential privacy, and its exact (epsilon, delta).",
            "accounting_assumptions": "a device answers each round at most once, with a vector "
            "whose L2 norm is at most 1. Nothing is gained from sampling.",
            "formal_statement": f"({round_up(event.epsilon)}, {event.delta:g})-DP.",
            "transparency_and_verifiability": "the mechanism and its accountant are in dpads's "
            "source, and `dpads verify` recomputes epsilon from the parameters below.",
        },
        assumptions=assumptions,
        not_covered=[
            "A person with several devices, and data about one person on another's device.",
            "The number of devices, as far as the default delta shows it.",
        ],
        seeded=seeded,
    )

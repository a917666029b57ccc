"""Chooses how the budget is shared between the wide part and the towers, from public facts alone.

On the real logs of docs/benchmarks.md the towers add less to the wide part than their share would
cost it. So they are trained only where they were asked for, or where the log is too long for the
wide part to see all of it.
"""

import logging

from dpads.compat.keras import keras
from dpads.errors import InputError, require_between
from dpads.models.ads import TwoTowerMLP, is_built_in
from dpads.models.wide.tables import columns_of
from dpads.training.context import FitContext
from dpads.training.own_model import compiled_loss
from dpads.training.phases.wide import WidePhase, chosen_rows
from dpads.training.wide.settings import WideSettings

log = logging.getLogger(__name__)

_BESIDE_TOWERS, _OF_A_LONG_LOG = 0.75, 0.25


def require_wide_share(share: float | None, model: keras.Model) -> None:
    if share is not None:
        require_between("wide_share", share, 0, 1)
        if share and not _can_be_wide(model):
            raise InputError("Only dpads's own models, with its own loss, can have a wide part.")


def choose_wide_share(context: FitContext, towers_asked_for: bool) -> float:
    """The wide part's share: 0 for none, and 1 if the towers are not trained."""
    model, data = context.graphs.model, context.data
    if not _can_be_wide(model) or _began_without(context):
        return 0.0
    seen = chosen_rows(data, len(columns_of(model.schema)), WideSettings())[0].size
    if seen < len(data.train):
        share, reason = _OF_A_LONG_LOG, f"it sees {seen:,} of the rows, and the towers see all"
    elif towers_asked_for or context.monitor.watched or not _has_default_towers(model):
        share, reason = _BESIDE_TOWERS, "the towers were asked for, so they are trained too"
    else:
        share, reason = 1.0, "at this size, neural towers would add little"
    log.info(f"Fitting a logistic regression, with --wide-share {share:g}: {reason}.")
    return share


def _can_be_wide(model: keras.Model) -> bool:
    return is_built_in(model) and compiled_loss(model, model.schema) is None


def _has_default_towers(model: keras.Model) -> bool:
    """Apart from the tables' size, which follows the log's."""
    own, usual = model.get_config(), TwoTowerMLP(model.schema).get_config()
    return all(own.get(key) == usual[key] for key in usual.keys() - {"name", "buckets"})


def _began_without(context: FitContext) -> bool:
    """Whether this resumes a run without a wide part, as all runs of 0.1.0 are."""
    folder, began_without = context.folder, False
    if folder and (saved := folder.load()):
        began_without = f"('{WidePhase.name}', " not in saved.identity.get("settings", "")
    return context.graphs.workers.from_chief(bytes([began_without])) == b"\1"

"""Settings as text, for checkpoints and seeded keys.

A resume compares this text with what its checkpoint holds, and a seeded key is derived from it. So
it must not change when a class is renamed or gains a field. It reads like `repr`, with the names
and the fields that the class had when it was first released. A later field appears only where it
differs from its default.
"""

from dataclasses import MISSING, fields, is_dataclass
from enum import EnumType
from typing import Any, get_args, get_type_hints

import numpy as np

_SAMPLER_FIELDS = "population clients_per_round rounds availability dropout"

# By stored class name, the fields that are always written, in order. Another class writes all.
_RELEASED_FIELDS = {
    "Column": "name kind role scale whole max_tokens",
    "Schema": "columns name missing needs_header stripped_tabs decimal encoding",
    "Reading": "holdout user_column max_rows_per_user negative_rate",
    "Schedule": "optimizer learning_rate momentum batch_size steps steps_per_epoch weighting",
    "Weighting": "knee noisy dense",
    "LabelPlan": "event blank_rate",
    "RandomizedResponse": "epsilon labels",
    "LabelStage": "plan schedule",
    "PlainStage": "schedule",
    "SgdStage": "plan schedule engine freezes",
    "SgdPlan": "event rows clip_norm counting_steps calibrating_steps",
    "SampledGaussian": "noise_multiplier sampling_rate steps delta adjacency",
    "RoundPlan": "participation strategy noise_multiplier delta clip_norm adaptive_clip restarts "
    "secure_sum_bits imitated",
    "Poisson": _SAMPLER_FIELDS,
    "Timer": f"{_SAMPLER_FIELDS} min_separation max_participation",
    "AdaptiveClip": "rounds quantile rate count_noise",
    "Blt": "buffer_decay output_scale",
    "Settings": "epsilon delta rounds clients_per_round min_cohort min_separation clip_norm "
    "client_learning_rate work server_optimizer server_learning_rate server_momentum criteria "
    "histograms",
    "LocalWork": "epochs batch_size max_examples",
    "Criteria": "os_versions assets max_age_days part",
    "Histogram": "of bins",
}

# The stored names of classes and fields that have another name in the code.
_STORED_NAMES = {
    "DataOptions": "Reading",
    "PreconditionerSettings": "Weighting",
    "PoissonSampler": "Poisson",
    "TimerSampler": "Timer",
    "preconditioner": "weighting",
    "count_threshold": "knee",
    "masked_rate": "blank_rate",
}

# Later fields whose default is not the old behaviour, with the value that is.
_OLD_VALUES = {"token_rules": 1}


def identity_text(value: Any) -> str:
    """The stable text of settings: dataclasses, containers and plain values."""
    if is_dataclass(value):
        pairs = (f"{name}={identity_text(each)}" for name, each in _stored_fields(value).items())
        return f"{_stored_name(type(value).__name__)}({', '.join(pairs)})"
    if isinstance(value, dict):
        pairs = (f"{key!r}: {identity_text(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(identity_text, value))}]"
    if isinstance(value, tuple):
        items = ", ".join(map(identity_text, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, np.number | np.bool_):  # NumPy 2 puts the type in its repr.
        return str(value)
    return repr(str(value) if isinstance(value, np.str_) else value)


def stored_dict(value: Any) -> dict[str, Any]:
    """Like `dataclasses.asdict`, with the stored names. It is what `release.json` holds."""
    return {
        name: stored_dict(each) if is_dataclass(each) else each
        for name, each in _stored_fields(value).items()
    }


def from_stored(kind: Any, stored: Any) -> Any:
    """The inverse of `stored_dict`, after JSON. Of a union, it makes the class that fits."""
    if isinstance(stored, list):
        return tuple(stored)
    if not isinstance(stored, dict):
        return kind(stored) if isinstance(kind, EnumType) else stored
    options: list[Any] = list(filter(is_dataclass, get_args(kind) or [kind]))
    for option in options:
        names = {_stored_name(field.name): field.name for field in fields(option)}
        if stored.keys() <= names.keys():
            hints = get_type_hints(option)
            return option(**{names[n]: from_stored(hints[names[n]], v) for n, v in stored.items()})
    raise ValueError(f"{sorted(stored)} are not the settings of {kind}")


def _stored_fields(value: Any) -> dict[str, Any]:
    own = {_stored_name(field.name): field for field in fields(value)}
    released = _RELEASED_FIELDS.get(_stored_name(type(value).__name__), " ".join(own)).split()
    later = [
        name
        for name, field in own.items()
        if name not in released
        and (field.repr or field.compare)  # Neither: it only says how files are read.
        and (
            field.default is MISSING
            or getattr(value, field.name) != _OLD_VALUES.get(name, field.default)
        )
    ]
    return {name: getattr(value, own[name].name) for name in (*released, *later)}


def _stored_name(name: str) -> str:
    return _STORED_NAMES.get(name, name)

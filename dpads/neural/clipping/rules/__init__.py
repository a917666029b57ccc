"""The fast engine's clipping rules, by type of layer.

Other layers are clipped by the rules of their ops (`ops`), or else in general (`any_layer`).
"""

from typing import Any

from dpads.compat.keras import classes, has_plain_call
from dpads.models.tower import DisjointEmbedding
from dpads.neural.clipping.rules.base import Rule
from dpads.neural.clipping.rules.dense import DenseRule
from dpads.neural.clipping.rules.embedding import EmbeddingRule
from dpads.neural.clipping.rules.recurrent import RecurrentRule

_RECURRENT = classes("layers.GRU", "layers.LSTM", "layers.SimpleRNN", "layers.RNN")

# By exact type: a subclass may compute anything.
RULES: dict[type, Any] = {
    **dict.fromkeys(classes("layers.Dense"), DenseRule),
    **dict.fromkeys((*classes("layers.Embedding"), DisjointEmbedding), EmbeddingRule),
    **dict.fromkeys(_RECURRENT, RecurrentRule),
}


def rule_of(layer: Any) -> Any:
    """The layer's rule, or None. One may have a method `applies`, to decline some settings."""
    rule = RULES.get(type(layer))
    applies = getattr(rule, "applies", lambda _: True)
    return rule if rule and has_plain_call(layer) and applies(layer) else None


def register_rule(layer_type: type, rule: type[Rule]) -> None:
    """Lets the fast engine clip layers of exactly this type.

    The guarantee then rests on `rule`: a norm that is too small under-clips. Test it against
    per-example gradients.
    """
    RULES[layer_type] = rule

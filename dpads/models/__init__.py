"""Keras models: towers, the ad models made of them, and the models of the federated tasks."""

from typing import Any, NamedTuple


class AdModel(NamedTuple):
    """A built-in ad model: its public class, what it is, and the settings of its size."""

    class_name: str
    title: str
    settings: tuple[str, ...]


_SIZES = ("embedding_dim", "buckets")
TOWER_MODELS = {
    "mlp": AdModel("TwoTowerMLP", "a two-tower MLP", (*_SIZES, "tower_units", "common_units")),
    "fm": AdModel("FactorizationMachine", "a factorization machine", _SIZES),
    "dcn": AdModel(
        "DeepCrossNetwork",
        "a deep cross network",
        (*_SIZES, "cross_layers", "cross_rank", "common_units"),
    ),
    "deepfm": AdModel("DeepFM", "a DeepFM", (*_SIZES, "common_units")),
}
MODELS = {"linear": AdModel("LinearModel", "a linear model", ("crosses",)), **TOWER_MODELS}


def linear_parts(model: Any) -> list[Any]:
    """A model's `LinearPart` for each label, if it has any. `dpads.models.beside` adds them."""
    return list(vars(model).get("_linear_parts") or vars(model).get("_linear_parts_beside", ()))


def model_name(class_name: str | None) -> str:
    """The choice of --model that gives this class, or else "custom"."""
    return next((name for name, m in MODELS.items() if m.class_name == class_name), "custom")


def model_title(name: str, has_linear_part: bool) -> str:
    """What was trained, in words."""
    title = MODELS[name].title if name in MODELS else "a Keras model of its owner's design"
    return f"{title} beside a linear part" if has_linear_part and name != "linear" else title

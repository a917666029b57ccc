"""What a run takes from an earlier one whose schema has other columns, and what it then states."""

from dataclasses import replace

from dpads.data.ads.schema_difference import shared_difference
from dpads.data.schema import Schema, name_key
from dpads.errors import InputError
from dpads.linear.carry import carried
from dpads.linear.model import Head
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.statements.statement import ONCE_PUBLIC, Statement
from dpads.runs.folder import Release
from dpads.runs.released.ad_model import linear_model_of, load_heads


def require_continuable(parent: Release, schema: Schema) -> None:
    """Columns other than labels may come, go and move. One that stays keeps its meaning."""
    difference = shared_difference(parent.schema(), schema)
    if difference:
        raise InputError(
            f"{parent.path} was trained with another schema: {difference}. A warm start can add, "
            "drop and reorder columns, but keeps the labels and each column's settings. Restore "
            "that, or train without --init-from."
        )
    if not (parent.model.has_linear_part or has_same_inputs(parent, schema)):
        raise InputError(
            f"The model of {parent.path} fits only its own features, in their order, and has no "
            "linear part to carry over. Keep those features, or train without --init-from, which "
            "also saves that run's cost."
        )


def has_same_inputs(parent: Release, schema: Schema) -> bool:
    """Whether the parent's features and labels are in the same places, as its towers need."""

    def names(own: Schema) -> list[str]:
        return [name_key(column.name) for column in (*own.features, *own.labels)]

    return names(parent.schema()) == names(schema)


def keeps_towers(parent: Release, schema: Schema) -> bool:
    return has_same_inputs(parent, schema) and parent.model.class_name != LINEAR_CLASS


def with_inputs_after(parent: Release, schema: Schema, is_new_model: bool) -> Schema:
    """`schema` with the parent's model's inputs. A new model for its weights must take the same."""
    before = parent.schema().inputs
    if not is_new_model:
        return replace(schema, inputs=before)
    if sorted((x.name, x.form) for x in before) != sorted((x.name, x.form) for x in schema.inputs):
        raise InputError(
            f"The model of {parent.path} takes other columns than this one, or takes them in "
            "another form, so its weights do not fit. Make the same model, or pass None."
        )
    sizes = {each.name: each.max_bytes for each in before}
    inputs = (replace(x, max_bytes=max(x.max_bytes, sizes[x.name])) for x in schema.inputs)
    return replace(schema, inputs=tuple(inputs))


def carried_heads(parent: Release, schema: Schema) -> list[Head]:
    """The parent's linear model or linear part, for this schema's labels and features."""
    model = linear_model_of(parent)
    load_heads(model, parent)
    before = model.schema
    heads = dict(zip((name_key(label.name) for label in before.labels), model.heads, strict=True))
    ordered = (heads[name_key(label.name)] for label in schema.labels)
    return [carried(head, before.features, schema.features) for head in ordered]


def with_dropped_columns(total: Statement, parent: Release, schema: Schema) -> Statement:
    """`total`, which includes earlier runs, with each public column of the parent that is dropped.

    The weights that remain were fitted beside that column without noise for it. So no total that
    includes that run protects it, however many runs later it comes back.
    """
    if not any("run" in phase for phase in total.phases):
        return total
    roles = {name_key(c.name): c.role for c in schema.columns if c.kind != "ignored"}
    roles |= dict.fromkeys(map(name_key, schema.conversion_times), "sensitive")
    for name in total.once_public:
        if roles.get(name_key(name)) == "sensitive":
            raise InputError(
                f"The column {name} is sensitive here, and was public in a run that {parent.path} "
                "builds on, whose weights may reveal it. Make it public, leave it out of the "
                "schema, or train without --init-from."
            )
    public = (c for c in parent.schema().columns if c.role == "public" and c.kind != "ignored")
    lines = [f"{ONCE_PUBLIC}{c.name}." for c in public if name_key(c.name) not in roles]
    return replace(total, not_covered=tuple(dict.fromkeys([*total.not_covered, *lines])))

"""The parts and charts of a page. Each escapes what it is given, so users' text stays text."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dpads.data.schema import Schema

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0; }
main { max-width: 62rem; margin: auto; padding: 1.5rem 1rem 4rem; overflow-wrap: anywhere; }
h1 { font-size: 1.8rem; line-height: 1.25; }
h2 { margin: 2.2rem 0 .4rem; font-size: 1.25rem; }
p, ul { margin: .4rem 0; } img { max-width: 100%; }
.lead { font-size: 1.1rem; font-weight: 600; margin-top: 1rem; }
.warning { background: #fff6e0; border-left: 4px solid #d99400; padding: .6rem 1rem; }
.scroll { overflow-x: auto; margin: .6rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #dde2e8; text-align: right; }
th { overflow-wrap: normal; } td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
td:first-child { white-space: normal; min-width: min(12rem, 25vw); }
dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: .3rem 1.2rem; }
dt { font-weight: 600; overflow-wrap: normal; } dd { margin: 0; }
pre { background: #f3f5f8; padding: .6rem .8rem; white-space: pre-wrap; }
h3 { font-size: 1rem; margin: 1rem 0 .2rem; }
.panels { display: grid; gap: 0 2rem;
  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
.panels table { width: 100%; } .panels td:first-child { min-width: 6rem; }
td svg { display: block; width: min(9rem, 22vw); height: .9rem; }
rect { fill: #6ea4d4; } line { stroke: #1c2430; vector-effect: non-scaling-stroke; }
"""

MARKERS = "osD^vP*X"


def write(path: Path, title: str, parts: Iterable[str]) -> None:
    text = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,">{_tag("title", title)}<style>{_STYLE}</style>'
        f"<main>{_tag('h1', title)}{''.join(parts)}</main></html>\n"
    )
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def heading(text: str) -> str:
    return _tag("h2", text)


def subheading(text: str) -> str:
    return _tag("h3", text)


def paragraph(text: str) -> str:
    return _tag("p", text)


def lead(text: str) -> str:
    return _tag("p", text, "lead")


def warning(text: str) -> str:
    return _tag("p", text, "warning")


def code(text: str) -> str:
    return _tag("pre", text)


def bullets(items: Iterable[str]) -> str:
    return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"


def facts(values: Mapping[str, str]) -> str:
    return f"<dl>{''.join(_tag('dt', k) + _tag('dd', v) for k, v in values.items())}</dl>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return _table(header, (_cells("td", row) for row in rows))


def bar_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], bars: Sequence[tuple[float, float | None]]
) -> str:
    """Each row ends in a bar from zero to a value, with whiskers of any given length."""
    ends = [value + side * (reach or 0) for value, reach in bars for side in (-1, 1)]
    low, high = min([0, *ends]), max([1e-9, *ends])

    def bar(value: float, reach: float | None) -> str:
        at = np.interp(
            [0, value, value - (reach or 0), value + (reach or 0)], (low, high), (0, 100)
        )
        shapes = f'<rect x="{min(at[:2]):.1f}" width="{abs(at[1] - at[0]):.1f}" height="2"/>'
        shapes += f'<line x1="{at[2]:.1f}" x2="{at[3]:.1f}" y1="1" y2="1"/>'
        return f'<td><svg viewBox="0 0 100 2" preserveAspectRatio="none">{shapes}</svg></td>'

    lines = (_cells("td", row) + bar(*own) for row, own in zip(rows, bars, strict=True))
    return _table([*header, ""], lines)


def _table(header: Sequence[str], lines: Iterable[str]) -> str:
    body = "".join(f"<tr>{line}</tr>" for line in (_cells("th", header), *lines))
    return f"<div class=scroll><table>{body}</table></div>"


def _cells(tag: str, texts: Sequence[str]) -> str:
    return "".join(_tag(tag, text) for text in texts)


def panels(parts: Iterable[str]) -> str:
    """Parts of a page, side by side where there is room."""
    return f"<div class=panels>{''.join(f'<section>{part}</section>' for part in parts)}</div>"


def image(figure: Figure, description: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def columns_by_role(schema: Schema) -> dict[str, str]:
    """The names of the labels, the sensitive columns and the public ones, for `facts`."""
    read = [column for column in schema.columns if column.kind != "ignored"]
    groups = {
        "Labels": schema.labels,
        "Sensitive columns": [c for c in read if c.role != "public" and c.kind != "label"],
        "Public columns, not protected": [c for c in read if c.role == "public"],
    }
    return {name: ", ".join(c.name for c in own) or "none" for name, own in groups.items()}


def _tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{f' class={style}' if style else ''}>{escape(str(text))}</{name}>"


def tidy(plot: Any) -> None:
    plot.grid(alpha=0.25)
    plot.spines[["top", "right"]].set_visible(False)


def reliability_chart(curves: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    plot = figure.subplots()
    lines = []
    for number, curve in enumerate(curves.values()):
        x, y = ([point[side] for point in curve] for side in ("predicted", "observed"))
        lines += plot.plot(x, y, marker=MARKERS[number % 8], markersize=4)
    plot.axline((0, 0), slope=1, color="grey", linewidth=1, linestyle="--")
    plot.set(xlabel="mean prediction", ylabel="observed mean")
    tidy(plot)
    legend = figure.legend(lines, list(curves), loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A label's name may have dollar signs.
    return figure


def curve_chart(x: np.ndarray, effects: np.ndarray, reach: np.ndarray) -> Figure:
    """`x` are at even steps of the rows. A long tail gets a logarithmic axis."""
    figure = Figure(figsize=(4.8, 2.6))
    figure.subplots_adjust(0.17, 0.11, 0.97, 0.97)
    plot = figure.subplots()
    plot.axhline(0, color="grey", linewidth=1)
    plot.fill_between(x, effects - reach, effects + reach, alpha=0.25, linewidth=0)
    plot.plot(x, effects, marker="o" if x.size < 30 else "", markersize=3)
    sizes = np.abs(x[x != 0])
    if sizes.size and sizes.max() > 10 * np.median(sizes):
        plot.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(np.quantile(sizes, 0.1))))
    plot.set_ylabel("effect on the logit")
    tidy(plot)
    return figure


def attack_chart(false_positives: np.ndarray, true_positives: np.ndarray) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    plot = figure.subplots()
    plot.loglog(false_positives, true_positives, label="the best attack, at most")
    plot.loglog(false_positives, false_positives, "--", color="grey", label="blind guessing")
    plot.set(xlabel="false alarms", ylabel="true guesses confirmed")
    for axis in (plot.xaxis, plot.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    tidy(plot)
    figure.legend(loc="outside right upper", frameon=False)
    return figure

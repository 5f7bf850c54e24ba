"""Rows as a Markdown table, and one of them as a chart."""

from collections.abc import Sequence
from html import escape

from benchmarks.workloads import Figure, Row

HEAD = "| Workload | Median (lowest to highest) | Result | Target |\n| --- | --- | --- | --- |"


def table_line(row: Row) -> str:
    figures = "<br>".join(map(_describe, row.figures))
    result = row.result if row.met else f"**{row.result}, missed**"
    return f"| {row.title} | {figures} | {result} | {row.target} |"


def chart(title: str, figures: Sequence[Figure]) -> str:
    """An SVG of horizontal bars, which reads on a light page and on a dark one."""
    ranked = sorted(figures, key=lambda each: -each.median)
    parts = [f'<text x="0" y="16" font-weight="bold">{escape(title)}</text>']
    for place, figure in enumerate(ranked):
        top, width = 32 + 28 * place, max(1, 420 * figure.median / ranked[0].median)
        colour = "#2f9e6e" if figure.name.startswith("eventbus") else "#9aa4ad"
        parts += [
            f'<text x="132" y="{top + 15}" text-anchor="end">{escape(figure.name)}</text>',
            f'<rect x="140" y="{top}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{146 + width:.0f}" y="{top + 15}">{_number(figure.median)}</text>',
        ]
    size = f'width="640" height="{36 + 28 * len(ranked)}"'
    style = 'font-family="sans-serif" font-size="14" fill="#77818b"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _describe(figure: Figure) -> str:
    text = f"{figure.name}: {_number(figure.median)}{figure.unit}"
    if len(figure.samples) == 1:
        return text
    return f"{text} ({_number(min(figure.samples))} to {_number(max(figure.samples))})"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.1f}"

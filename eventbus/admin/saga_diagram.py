"""Lays out a saga's transitions for `parts/saga_diagram.html`.

The states form a column. Each step leaves its state on a row of its own, which holds its label,
and the steps that lead to one state share a vertical line. So no label meets another, or a line.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from django.utils.text import Truncator

from eventbus.operations.health.sagas import SeenTransition, StateCount

_ROW, _GAP, _LANE, _CHARACTER, _PADDING = 20, 14, 12, 7, 10
_LONGEST_NAME = 24


@dataclass(frozen=True)
class DiagramBox:
    label: str
    kind: str
    top: int
    height: int


@dataclass(frozen=True)
class DiagramArrow:
    label: str
    description: str
    y: int
    path: str
    head: str


@dataclass(frozen=True)
class SagaDiagram:
    width: int
    height: int
    box_width: int
    boxes: Sequence[DiagramBox]
    arrows: Sequence[DiagramArrow]


def saga_diagram(states: Sequence[StateCount], seen: Sequence[SeenTransition]) -> SagaDiagram:
    ends = [name for each in seen for name in (each.source, each.target)]
    names = list(dict.fromkeys(["", *(each.state for each in states), *ends]))
    finals = {each.state for each in states if each.is_final}
    boxes, top = {}, 1
    for name in names:
        # The first row is for the arrow that comes in, which the start lacks.
        rows = max(1, bool(name) + sum(each.source == name for each in seen))
        kind = "final" if name in finals else "state" if name else "start"
        boxes[name] = DiagramBox(_short(name or "start"), kind, top, rows * _ROW + _PADDING)
        top += boxes[name].height + _GAP
    labels = {each: f"{_short(each.step)} \N{MULTIPLICATION SIGN}{each.count:,}" for each in seen}
    edge = _CHARACTER * max(len(box.label) for box in boxes.values()) + 3 * _PADDING
    first_lane = edge + _CHARACTER * max(map(len, labels.values()), default=0) + _PADDING
    targets = [name for name in names if any(each.target == name for each in seen)]
    arrows = []
    for name, box in boxes.items():
        leaving = [each for each in seen if each.source == name]
        for row, each in enumerate(sorted(leaving, key=lambda each: names.index(each.target))):
            y = box.top + _PADDING + _ROW * (row + bool(name)) + _ROW // 2
            lane, entry = first_lane + _LANE * targets.index(each.target), boxes[each.target].top
            entry += _PADDING
            arrows.append(
                DiagramArrow(
                    label=labels[each],
                    description=f"From {name or 'the start'} to {each.target} by {each.step}",
                    y=y,
                    path=_path(edge, y, lane, entry),
                    head=f"M{edge + 1},{entry}l8,-4v8z",
                )
            )
    width = first_lane + _LANE * len(targets)
    return SagaDiagram(width, top - _GAP + 1, edge - 1, list(boxes.values()), arrows)


def _path(edge: int, start: int, lane: int, end: int) -> str:
    """Out to the lane, along it, and back. Round corners tell a turn from a crossing."""
    turn = 6 if end > start else -6
    return f"M{edge},{start}H{lane - 6}q6,0 6,{turn}V{end - turn}q0,{turn} -6,{turn}H{edge + 8}"


def _short(name: str) -> str:
    return Truncator(name).chars(_LONGEST_NAME)

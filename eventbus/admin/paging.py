"""Splits a long list into pages. `parts/paging.html` shows the footer of a `ListPage`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

T = TypeVar("T")

ROWS_A_PAGE = 50


@dataclass(frozen=True)
class ListPage(Generic[T]):
    rows: Sequence[T]
    summary: str
    """Which part of the list this is. It is empty if this is all of it."""
    links: Sequence[tuple[str, str]]
    """The label and the address of each link to another page."""


def numbered_page(
    request: HttpRequest,
    rows: Sequence[T] | QuerySet[Any, T],
    *,
    size: int = ROWS_A_PAGE,
    parameter: str = "page",
    order: str = "",
    labels: tuple[str, str] = ("Previous", "Next"),
) -> ListPage[T]:
    """For a list that can be counted. A wrong page number gives the nearest page.

    `order` ends the summary, as in "51 to 100 of 131, oldest first".
    """
    page = Paginator(rows, size).get_page(request.GET.get(parameter))
    if not page.has_other_pages():
        return ListPage(list(page), "", [])
    summary = f"{page.start_index():,} to {page.end_index():,} of {page.paginator.count:,}"
    links = []
    if page.has_previous():
        links.append((labels[0], _address(request, parameter, page.previous_page_number())))
    if page.has_next():
        links.append((labels[1], _address(request, parameter, page.next_page_number())))
    return ListPage(list(page), f"{summary}, {order}" if order else summary, links)


def cursor_page(
    request: HttpRequest,
    rows: Sequence[T],
    parameter: str,
    next_cursor: object | None,
    *,
    summary: str = "",
    labels: tuple[str, str] = ("Newest", "Older"),
) -> ListPage[T]:
    """For a list that the caller reads from the cursor in `parameter`. None ends the list.

    `labels` are those of the links to the first page and to the next one.
    """
    links = []
    if request.GET.get(parameter):
        links.append((labels[0], _address(request, parameter, None)))
    if next_cursor is not None:
        links.append((labels[1], _address(request, parameter, next_cursor)))
    return ListPage(rows, summary, links)


def _address(request: HttpRequest, parameter: str, value: object | None) -> str:
    query = request.GET.copy()
    query.pop(parameter, None)
    if value is not None:
        query[parameter] = str(value)
    return f"?{query.urlencode()}"

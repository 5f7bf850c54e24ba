"""The parts that every page shares: the tabs and the footer of a long list."""

import re

import pytest

from eventbus.admin.paging import cursor_page, numbered_page
from tests.operations.conftest import CONSOLE


@pytest.mark.parametrize(
    ("number", "first", "summary", "labels"),
    [
        ("x", 0, "1 to 50 of 131, oldest first", ["Next"]),
        ("2", 50, "51 to 100 of 131, oldest first", ["Previous", "Next"]),
        ("99", 100, "101 to 131 of 131, oldest first", ["Previous"]),
    ],
)
def test_a_numbered_page_says_which_part_it_is(rf, number, first, summary, labels):
    page = numbered_page(rf.get("/", {"page": number}), range(131), order="oldest first")
    assert (page.rows[0], page.summary, list(dict(page.links))) == (first, summary, labels)


def test_a_short_list_has_no_footer(rf):
    page = numbered_page(rf.get("/"), range(50))
    assert (len(page.rows), page.summary, page.links) == (50, "", [])


def test_a_link_keeps_the_search(rf):
    page = cursor_page(rf.get("/", {"q": "a&b", "below": 9}), [], "below", 4)
    assert page.links == [("Newest", "?q=a%26b"), ("Older", "?q=a%26b&below=4")]


@pytest.mark.parametrize(
    ("path", "tab"),
    [("", "Overview"), ("subscribers/shop/pause/", "Overview"), ("outbox/?page=2", "Outbox")],
)
def test_a_page_marks_its_own_tab(shop, operator, path, tab):
    shop.declare()
    tabs = operator.get(CONSOLE + path).content.decode().partition('class="eb-tabs"')[2]
    assert re.findall(r'aria-current="page">([^<]*)', tabs) == [tab]

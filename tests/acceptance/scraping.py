"""A client of `consume --http`."""

import re
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

ANY_PORT = ("--http", "127.0.0.1:0")


class Scraper:
    def __init__(self, consumer):
        line = consumer.wait_for_line("/live and /ready at")
        self.url = re.search(r"http://\S+", line)[0]

    def get(self, path):
        try:
            response = build_opener(ProxyHandler({})).open(self.url + path, timeout=60)
        except HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def totals(self, *names):
        """Each metric's sum over its labels, or None if it is missing."""
        samples = self.samples()
        values = {name: [s.value for s in samples if s.name == name] for name in names}
        return {name: sum(each) if each else None for name, each in values.items()}

    def wait_for(self, consumer, **expected):
        __tracebackhide__ = True
        expected = {f"eventbus_{name}": value for name, value in expected.items()}
        try:
            consumer.wait_until(lambda: self.totals(*expected) == expected)
        except AssertionError:
            assert self.totals(*expected) == expected

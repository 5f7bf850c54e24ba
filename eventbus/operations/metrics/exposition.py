"""The text of /metrics. Only this module needs prometheus-client."""

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from eventbus.operations.metrics.catalogue import CATALOGUE
from eventbus.operations.metrics.inspector import Inspectable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(inspected: Inspectable) -> bytes:
    """Our metrics, then those that the project has put in the default registry."""
    return generate_latest(_Collector(inspected)) + generate_latest(REGISTRY)


class _Collector:
    def __init__(self, inspected: Inspectable) -> None:
        self._inspected = inspected

    def collect(self) -> list[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for name, labels, value in self._inspected.samples():
            if name not in families:
                metric = CATALOGUE[name]
                kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
                families[name] = kind(name, metric.help, labels=metric.labels)
            families[name].add_metric(labels, value)
        return list(families.values())

"""The example alert rules, run by Prometheus's own promtool."""

import json
import shutil
import subprocess

import pytest

from tests.spawning import ROOT

pytestmark = pytest.mark.slow

PARTITION = 'subscriber="shop",topic="order",partition="0"'
ALIVE = {'eventbus_loop_up{subscriber="shop"}': "1x60"}
PINNED = {
    f"eventbus_lag_records{{{PARTITION}}}": "1000+100x60",
    f"eventbus_committed_offset{{{PARTITION}}}": "7x60",
}
DIED = {'eventbus_loop_up{subscriber="shop"}': "1x20 stale"}


def verdict(status):
    return {f'eventbus_subscriber_status{{subscriber="shop",status="{status}"}}': "1x60"}


@pytest.fixture(scope="module")
def promtool():
    if (program := shutil.which("promtool")) is None:
        pytest.skip("needs promtool on PATH")
    return program


@pytest.mark.parametrize(
    ("series", "alerts"),
    [
        (ALIVE | verdict("ok"), []),
        (DIED, ["NoConsumer", "SubscriberGone"]),
        (DIED | {'eventbus_loop_up{subscriber="another"}': "1x60"}, ["SubscriberGone"]),
        (DIED | verdict("stopped"), ["NoConsumer", "SubscriberStopped"]),
        (ALIVE | verdict("stopped"), ["SubscriberStopped"]),
        (ALIVE | PINNED | verdict("stalled"), ["CommitStalled", "SubscriberStalled"]),
        (ALIVE | PINNED | {f"eventbus_partition_waiting_by_choice{{{PARTITION}}}": "1x60"}, []),
        (ALIVE | verdict("falling_behind"), ["FallingBehind"]),
        (ALIVE | {'eventbus_schedules_overdue{connection="a"}': "2x60"}, ["SchedulesOverdue"]),
    ],
    ids=[
        "all is well",
        "the only process is killed",
        "and another project's lives",
        "and the monitor runs",
        "no relay",
        "a hung handler",
        "a deferred event",
        "a backlog that grows in the database",
        "a paused scheduler",
    ],
)
def test_what_fires_after_half_an_hour(promtool, tmp_path, series, alerts):
    firing = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="Eventbus{n}"}}', "value": 1} for n in alerts],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    file = tmp_path / "test.yml"
    file.write_text(json.dumps({"rule_files": [str(ROOT / "docs/alerts.yml")], "tests": [test]}))

    result = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr

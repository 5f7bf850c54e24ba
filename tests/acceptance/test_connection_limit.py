import re

import psycopg
import pytest

from tests.acceptance.site import interleaved

STATED = re.compile(r"at most (\d+) database connections: (\d+) for handlers, (\d+) more")
OPEN = (
    "SELECT count(*), count(*) FILTER (WHERE query = 'SELECT ''handler''') FROM pg_stat_activity "
    "WHERE datname = current_database() AND backend_type = 'client backend' "
    "AND pid <> pg_backend_pid()"
)


@pytest.mark.slow
def test_a_process_whose_handlers_all_hang_opens_no_more_than_it_has_stated(site, kafka):
    kafka.create_topic(site.topic)
    site.install(
        """
        def declare(name, **options):
            @Subscriber(name, **options).handler("order", name=name)
            def work(event: Stepped):
                connection.cursor().execute("SELECT 'handler'")
                note(name, event)
                wait_for("gate")

        declare("first")
        declare("second")
        declare("third")
        declare("own", concurrency=3)
        """,
        settings='DATABASES["default"]["CONN_MAX_AGE"] = None',
        THREADS=6,
        JOURNAL_DAYS=1,
    )
    checked = STATED.search(site.run("check", "--deploy", "--tag", "eventbus"))
    most, handlers, spare = map(int, checked.groups())
    assert (handlers, spare) == (9, 4)
    site.produce(interleaved(40, 1))
    samples = []

    with psycopg.connect(site.database_url, autocommit=True) as observer:

        def of_handlers():
            samples.append(observer.execute(OPEN).fetchone())
            return samples[-1][1]

        consumer = site.consume()
        names = ["first", "second", "third", "own"]
        consumer.wait_until(lambda: of_handlers() and all(len(site.seen(n)) > 1 for n in names))
        site.open("gate")
        consumer.wait_until(lambda: of_handlers() and all(len(site.seen(n)) == 40 for n in names))
        consumer.wait_until(lambda: of_handlers() == 0)

    assert checked[0] in consumer.output
    assert handlers <= max(each[1] for each in samples) <= handlers + spare
    assert max(each[0] for each in samples) <= most

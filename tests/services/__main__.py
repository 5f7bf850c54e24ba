"""Run the tests' servers until Ctrl-C, and print the variables that point the tests at them."""

import argparse
import contextlib
import signal
import sys
import time

from tests.services import SERVICES, Kafka, Unavailable
from tests.services.service import is_free


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.services", description=__doc__)
    parser.add_argument("names", nargs="+", choices=SERVICES)
    parser.add_argument("--kafka-port", type=int, help="default: a free one")
    options = parser.parse_args()
    if options.kafka_port and not is_free(options.kafka_port):
        sys.exit(f"Port {options.kafka_port} is in use. Stop what has it, or choose another.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        services = [start(name, options.kafka_port, stack) for name in options.names]
        print("Ready. Ctrl-C stops everything and deletes its data.", file=sys.stderr)
        while all(service.running for service in services):
            time.sleep(1)
        sys.exit("\n".join(each.process.describe() for each in services if not each.running))


def start(name, kafka_port, stack):
    service = Kafka(port=kafka_port, heap="1g") if name == "kafka" else SERVICES[name]()
    print(f"Starting {name} on {service.address}", file=sys.stderr)
    try:
        stack.enter_context(service)
    except Unavailable as error:
        sys.exit(f"Cannot start {name}: {error}.")
    print(f"  pid {service.process.pid}, log {service.process.log}", file=sys.stderr)
    print(f"export {service.variable()}={service.url}", flush=True)
    return service


if __name__ == "__main__":
    main()

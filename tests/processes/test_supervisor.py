"""The kernel may give a process's signal to any of its threads."""

import sys

SIGNALLING_ITS_OWN_THREAD = """
import signal, sys, threading, time
from eventbus.processes.supervisor import supervise

def signal_once_the_main_thread_sleeps():
    time.sleep(0.3)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

class Hung:
    name, stopped = "Hung", threading.Event()

    def run(self):
        signal_once_the_main_thread_sleeps()
        self.stopped.wait()
        signal_once_the_main_thread_sleeps()
        threading.Event().wait()

    def stop(self):
        self.stopped.set()

supervise([Hung()], stop_timeout=600)
"""


def test_both_signals_are_noticed_when_another_thread_gets_them(spawn):
    process = spawn([sys.executable, "-c", SIGNALLING_ITS_OWN_THREAD])
    assert process.wait() == 143

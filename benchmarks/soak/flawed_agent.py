"""An agent that loses events without a word, leaks memory and descriptors, and has a thread crash, for `--plant`."""

import itertools
import os
import threading

from stallscope.agent.spool import Spool
from stallscope.cli.main import main

add_events, batches, leaked = Spool.add_events, itertools.count(1), []


def add_most_events(*arguments, **options):
    leaked.append((os.urandom(128 << 10), os.dup(0)))
    if next(batches) % 20:
        add_events(*arguments, **options)


Spool.add_events = add_most_events
threading.Thread(target=lambda: 1 / 0).start()
main()

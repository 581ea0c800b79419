"""Judges seeded problems one after another, and reports those that show a fault."""

import faulthandler
import sys
from collections import Counter
from functools import partial

SECONDS_FOR_ONE = 120


def hunt_as_asked(judge, describe, usual_count):
    """By the command line: a count, the first seed, and where the fused kernels run."""
    judge, describe = (
        partial(each, fused=next(iter(sys.argv[3:]), None)) for each in (judge, describe)
    )
    return hunt(judge, describe, usual_count, *map(int, sys.argv[1:3]))


def hunt(judge, describe, usual_count, count=None, first=0):
    """`judge(seed)` gives a status, and a fault or None. Returns the exit code."""
    statuses, faults = Counter(), 0
    for seed in range(first, first + (count or usual_count)):
        faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
        try:
            status, fault = judge(seed)
        except Exception as error:
            status, fault = "raised", repr(error)
        statuses[status] += 1
        if fault:
            faults += 1
            print(f"seed {seed}: {describe(seed)} is {status}: {fault}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(dict(statuses), f"{faults} faults")
    return int(faults > 0)

"""What must hold afterwards. Each check yields pairs of a verdict and a line for the report."""

import statistics
from collections import Counter, defaultdict

import numpy as np

from stallscope.analysis.reader import dtype_of
from stallscope.core.records import EVENT, INCIDENT, Incident
from stallscope.tracer.events import Type
from support.agents import read_blocks, read_rows

from .sites import HELD_SETTINGS

MEMORY_SLACK_BYTES = 2 << 20
COUNT_SLACK = 2  # descriptors or threads


def stored_events(site):
    """By the job's pid."""
    payloads = defaultdict(bytearray)
    for block, names in read_blocks(site.copy, EVENT.kind):
        payloads[int(names[block.source].partition(":")[0])] += block.payload()
    return {pid: np.frombuffer(payload, dtype_of(EVENT)) for pid, payload in payloads.items()}


def steps_to_export(site):
    return {
        (pid, number)
        for pid, events in stored_events(site).items()
        for number in events["seq"][events["type"] == Type.STEP_BEGIN].tolist()
    }


def arrivals(site):
    return Counter(tuple(map(int, line.split())) for line in site.arrivals.read_text().split("\n")[:-1])


def events(site):
    stored, dropped = stored_events(site), Counter()
    for row in read_rows(site.copy, INCIDENT):
        if row["kind"] == Incident.DROPPED and ":" in row["subject"]:
            dropped[int(row["subject"].partition(":")[0])] += int(row["value"])
    # A repeated event must not make up for a missing one.
    repeats = sum(len(own) - len(np.unique(own.view(f"V{own.itemsize}"))) for own in stored.values())
    wrong = {
        pid: off for pid, count in site.written.items() if (off := len(stored.get(pid, ())) + dropped[pid] - count)
    }
    yield (
        not wrong and not repeats,
        f"{len(site.written)} jobs wrote {sum(site.written.values()):,}; {sum(map(len, stored.values())):,} stored,"
        f" {dropped.total():,} counted as dropped, {repeats} stored twice" + f"; off by pid: {wrong}" * bool(wrong),
    )


def export(site):
    wanted, arrived = steps_to_export(site), arrivals(site)
    yield (
        bool(wanted) and wanted == arrived.keys(),
        f"over {site.protocol}, {len(wanted & arrived.keys()):,} of {len(wanted):,} stored steps arrived,"
        f" {len(arrived.keys() - wanted)} others, and {arrived.total() - len(arrived):,} again",
    )


def _early_and_late(site, part, column):
    """The second quarter of the run, after the caches have filled, and the last."""
    values = [row[column] for row in site.usage if row[1] == part]
    quarter = max(len(values) // 4, 1)
    return values[quarter : 2 * quarter], values[-quarter:]


def memory(site):
    for part in site.spared:
        early, late = map(statistics.median, _early_and_late(site, part, 2))
        yield late <= early + MEMORY_SLACK_BYTES, f"{part}: {early / 2**20:.1f} to {late / 2**20:.1f} MiB"


def descriptors(site):
    """By their floor, which a leak raises and a passing connection does not."""
    for part in site.spared:
        for column, name in ((3, "descriptors"), (4, "threads")):
            early, late = map(min, _early_and_late(site, part, column))
            yield late <= early + COUNT_SLACK, f"{part}: {early} to {late} {name}"


def settings(site):
    by_cause = defaultdict(list)
    for cause, *outcome in site.restores:
        by_cause[cause].append(outcome)
    for cause, outcomes in by_cause.items():
        held, took_s, stuck = zip(*outcomes, strict=True)
        yield (
            not any(stuck),
            f"after the end of {cause}: back {sum(not each for each in stuck)} times of {len(stuck)},"
            f" {sum(held)} with something held, within {max(took_s):.1f} s",
        )
    seen = site.ever_changed & set(HELD_SETTINGS)
    yield len(seen) == len(HELD_SETTINGS), f"{len(seen)} of the policy's {len(HELD_SETTINGS)} were seen held"


def logs(site):
    texts = [site.node.log_path(log).read_text() for log in ("agent", "power", "job")]
    crashes = sum(text.count("Traceback") for text in texts)
    yield not crashes, f"{crashes} tracebacks"


CHECKS = (events, export, memory, descriptors, settings, logs)

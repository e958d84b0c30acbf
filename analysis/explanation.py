"""The whole analysis, from paths to answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stallscope.core.errors import InputError
from stallscope.core.segments import SUFFIX, find_segments

from .arrays import SECOND
from .bubbles import Bubble
from .delays import TracedRun
from .findings import find_findings
from .matching import clock_shifts_ns, match
from .model import Finding, Run, Stall
from .outside import OutsideRun, find_engines
from .reader import ALL_TIME, SegmentReader
from .recording import Recording
from .summary import Summary, summarize
from .traced import traced_jobs
from .verdicts import find_stalls

BASELINE_NS = 60 * SECOND  # read on both sides of a window, to learn what is usual


@dataclass(eq=False)
class Explanation:
    recording: Recording
    runs: list[Run]
    stalls: list[Stall]

    @cached_property
    def findings(self) -> list[Finding]:
        return [finding for run in self.runs for finding in find_findings(run, self._stalls_of(run))]

    @cached_property
    def summaries(self) -> list[Summary]:
        return [summarize(run, self._stalls_of(run)) for run in self.runs]

    @cached_property
    def bubbles(self) -> dict[Stall, Sequence[Bubble]]:
        return {stall: own for summary in self.summaries for stall, own in summary.bubbles.items()}

    def _stalls_of(self, run: Run) -> list[Stall]:
        return [stall for stall in self.stalls if stall.job is run.job]


def explain(paths: Sequence[Path], window_ns: tuple[int, int] = ALL_TIME) -> Explanation:
    """Raises InputError if nothing can be read. Whatever else is wrong with the input becomes a warning."""
    foreign = [path for path in paths if path.exists() and not any(f.suffix == SUFFIX for f in find_segments(path))]
    if not foreign:
        return explain_segments(open_segments(paths), window_ns)
    from .foreign import explain_foreign

    recording, runs, stalls = Recording(), [], []
    if own := [path for path in paths if path not in foreign]:
        try:
            recorded = explain_segments(open_segments(own), window_ns)
            recording, runs, stalls = recorded.recording, recorded.runs, recorded.stalls
        except InputError as error:
            recording.warnings.append(str(error))
    for run, found in explain_foreign(foreign, recording):
        runs.append(run)
        stalls += [stall for stall in found if stall.end_ns >= window_ns[0] and stall.start_ns <= window_ns[1]]
    if not runs and not recording.nodes:
        raise InputError("; ".join(recording.warnings[:5]))
    return Explanation(recording, runs, sorted(stalls, key=lambda stall: stall.start_ns))


def open_segments(paths: Sequence[Path]) -> SegmentReader:
    problems, files = [], []
    for path in paths:
        if not path.exists():
            problems.append(f"{path} does not exist")
        elif not (found := find_segments(path)):
            problems.append(f"{path} holds no recording")
        else:
            files += found
    reader = SegmentReader(files)
    reader.warnings[:0] = problems
    if not reader.clock_maps:
        raise InputError("; ".join(reader.warnings) or "nothing has been recorded yet")
    return reader


def explain_segments(reader: SegmentReader, window_ns: tuple[int, int] = ALL_TIME) -> Explanation:
    since_ns, until_ns = window_ns
    wider_ns = since_ns - BASELINE_NS, until_ns + BASELINE_NS
    recording = reader.recording(wider_ns)
    jobs = [match(job) for job in traced_jobs(recording)]
    if shifts_ns := clock_shifts_ns(jobs):
        reader.shift_clocks(shifts_ns)
        recording = reader.recording(wider_ns)
        jobs = [match(job) for job in traced_jobs(recording)]
    engines = find_engines(recording, jobs)
    hooked = [job for job in jobs if all(engine.job is not job for engine in engines)]
    runs: list[Run] = [*map(TracedRun, hooked), *map(OutsideRun, engines)]
    runs = [run for run in runs if any(rank.lived(since_ns, until_ns) for rank in run.job.ranks)]
    stalls = [s for run in runs for s in find_stalls(run, recording) if s.end_ns >= since_ns and s.start_ns <= until_ns]
    return Explanation(recording, runs, sorted(stalls, key=lambda stall: stall.start_ns))

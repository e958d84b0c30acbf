"""Real agents for tests, and a plain reader for what they record."""

import contextlib
import signal
import socket
import subprocess
from pathlib import Path

from stallscope.core import segments
from stallscope.core.notes import decode_notes
from stallscope.core.records import EVENT, INCIDENT
from stallscope.tracer.channel import ask
from support import STALLSCOPE, wait_for


def free_port():
    """A loopback port that is free for both TCP and UDP."""
    while True:
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp, contextlib.suppress(OSError):
            tcp.bind(("127.0.0.1", 0))
            udp.bind(tcp.getsockname())
            return tcp.getsockname()[1]


def read_blocks(path, kind):
    """Each block of one kind under a folder, with its segment's names."""
    for segment in segments.find_segments(Path(path)):
        names = {}
        for block in segments.scan(segment.read_bytes()):
            if block.kind == segments.NAMES:
                names |= segments.decode_names(block)
            elif block.kind == kind:
                yield block, names


def read_rows(path, layout):
    """Every record of one layout under a folder, as dicts. Events also get their "source"."""
    fields = [name for name, _ in layout.fields]
    return [
        dict(zip(fields, row, strict=True)) | ({"source": names[block.source]} if layout is EVENT else {})
        for block, names in read_blocks(path, layout.kind)
        for row in segments.decode_rows(layout, block, names)
    ]


def read_notes(path):
    """Pairs of a source and one of its notes."""
    return [
        (names[block.source], note)
        for block, names in read_blocks(path, segments.NOTES)
        for note in decode_notes(block.payload())
    ]


class Agent:
    """`stallscope agent` in a process of its own. `command` replaces those two words, or wraps them."""

    def __init__(self, state_dir, *flags, command=(STALLSCOPE, "agent"), **options):
        self.state_dir = Path(state_dir)
        self.state_dir.mkdir(parents=True, exist_ok=True)
        self._log = self.state_dir.with_name(f"{self.state_dir.name}.log")
        with self._log.open("ab") as log:
            arguments = map(str, (*command, "--state-dir", state_dir, *flags))
            self.process = subprocess.Popen(list(arguments), stdout=log, stderr=log, **options)

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, f"the agent exited with {self.process.returncode}:\n{self.log()}"
            with contextlib.suppress(OSError):
                return self.status()["ready"]

        wait_for(ready)

    def ask(self, request, **fields):
        return ask(self.state_dir, {"request": request, **fields}, timeout_s=60)

    def status(self):
        return self.ask("status")

    def log(self):
        return self._log.read_text()

    def rows(self, layout):
        return read_rows(self.state_dir, layout)

    def notes(self):
        return read_notes(self.state_dir)

    def incidents(self, kind):
        return [row for row in self.rows(INCIDENT) if row["kind"] == kind]

    def stop(self):
        """End it as systemd would, and return its exit status."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()


@contextlib.contextmanager
def running_agent(state_dir, *flags, **options):
    """An agent that is ready, and is stopped at the end of the block."""
    agent = Agent(state_dir, *flags, **options)
    try:
        agent.wait_until_ready()
        yield agent
    finally:
        agent.stop()

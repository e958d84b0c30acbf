"""Input past a limit is refused by the real command, with one message, in little memory and CPU time."""

import gzip
import os
import pickle
import resource
import struct
import zlib

import pytest
import zstandard

from stallscope.core import segments
from stallscope.core.records import EVENT, EXCHANGE, SAMPLE, WALL, Tier
from support import stallscope

MEMORY_BYTES, CPU_S = 512 << 20, 10


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))


def refusal(*arguments):
    done = stallscope(*arguments, preexec_fn=capped, timeout=240)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


def sparse(path, start=b""):
    path.write_bytes(start)
    os.truncate(path, 8 << 30)
    return path


def opening():
    encoder = segments.SegmentEncoder(segments.Head("id", "attic", "boot", Tier.HOST))
    return encoder.opening + encoder.rows(WALL, [(1, 10**18, 10**18)]) + encoder.notes("1:1", [])


def zeros(kind, row_bytes, blocks):
    """Blocks of 2 kB that unpack to nearly 64 MiB each."""
    size = segments.MAX_PAYLOAD_BYTES // row_bytes * row_bytes
    stored = zstandard.compress(bytes(size), 1)
    bodies = (struct.pack("<4sBBIIIqq", b"\x89STL", 1, kind, 1, size, len(stored), 1, n + 1) for n in range(blocks))
    return b"".join(body + stored + struct.pack("<I", zlib.crc32(body + stored)) for body in bodies)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("peer = " + "[" * 30_000, "nested more than 16 deep"),
        ("peer = " + "[" * 17 + "]" * 17, "nested more than 16 deep"),
        ("a." * 30_000 + "a = 1", "line 1 has more than 500 dots"),
        ("spool_mib = " + "9" * 60_000, "thousands of digits"),
        (None, "limit of 64 KiB"),
    ],
    ids=["deep", "nested", "dotted", "digits", "endless"],
)
def test_a_config(tmp_path, text, message):
    (tmp_path / "agent.toml").write_text(text or "")
    assert message in refusal("agent", "--config", tmp_path / "agent.toml" if text else "/dev/zero")


def test_an_endless_key_file():
    assert "not a whole key file" in refusal("agent", "--key-file", "/dev/zero")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: opening() + zeros(EVENT.kind, EVENT.struct.size, 100), "records, and the limit is 80,000,000"),
        (lambda: opening() + zeros(SAMPLE.kind, SAMPLE.struct.size, 100), "records, and the limit is 80,000,000"),
        (lambda: opening() + zeros(EXCHANGE.kind, EXCHANGE.struct.size, 100), "the limit is 40,000,000"),
        (lambda: opening() + zeros(segments.NOTES, 1, 2), "names and notes are over the limit of 64 MiB"),
        (
            lambda: struct.pack("<4sBBIIIqq", b"\x89STL", 1, 1, 0, 0, 4 << 20, 0, 0) * 250_000,
            "not a stallscope segment",
        ),
        (None, "limit of 256 MiB"),
    ],
    ids=["events", "samples", "heartbeats", "notes", "false headers", "large"],
)
def test_a_recording(tmp_path, content, message):
    path = tmp_path / "a.seg"
    path.write_bytes(content()) if content else sparse(path)
    assert message in refusal("explain", path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * (8 << 20)) * 200, "limit of 1024 MiB"),
        (lambda: b'{"traceEvents": [{"args": ' + b"[" * 10**6, "nested too deeply"),
        (lambda: pickle.dumps({"version": "2", "entries": [{}] * 1_000_001}), "limit of 1,000,000 entries"),
        (lambda: b"\x80\x02})" + pickle.TUPLE1 * 10**6 + b"Ns.", "tuples inside tuples"),
        (None, "limit of 1024 MiB"),
    ],
    ids=["gzip", "deep", "entries", "tuples", "large"],
)
def test_another_tools_file(tmp_path, content, message):
    path = tmp_path / "rank_0"
    path.write_bytes(content()) if content else sparse(path, b"{")
    assert message in refusal("explain", path)

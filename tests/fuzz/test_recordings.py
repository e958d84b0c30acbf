"""Damaged rings and segments, through all that reads them."""

import contextlib
import io
import json
import os
import shutil
import struct
import zlib
from collections import Counter

import pytest
import zstandard

from stallscope.agent.clock import Clock
from stallscope.agent.control_slices import slice_spool
from stallscope.agent.export_tail import Cursor, Tail
from stallscope.agent.jobs_followed import Followed
from stallscope.agent.node import Node
from stallscope.agent.spool import Spool
from stallscope.analysis.as_json import as_json
from stallscope.analysis.as_text import as_text
from stallscope.analysis.explanation import explain_segments, open_segments
from stallscope.analysis.export import all_spans, write_otlp
from stallscope.core import segments
from stallscope.core.config import Config
from stallscope.core.control import control_pb2 as api
from stallscope.core.errors import InputError
from stallscope.core.records import LAYOUTS, NAME, WALL, Incident, Tier
from stallscope.tracer.events import EVENT, Op, Type
from stallscope.tracer.ring import EVENTS_AT, RingReader, RingWriter
from support.fuzzing import damaged_bytes, damaged_value, for_seeds
from support.simulation import Cluster

HEADER = struct.Struct("<4sBBIIIqq")
SLOTS = 64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def explain_and_export(folder):
    reader = open_segments([folder])
    explanation = explain_segments(reader)
    as_text(explanation)
    json.dumps(as_json(explanation), allow_nan=False)
    write_otlp(io.BytesIO(), all_spans(reader, explanation, all_operations=False))
    return explanation


def node_in(state_dir):
    config, clock = Config(state_dir=state_dir, node="attic"), Clock()
    clock.boot_id = "boot"
    return Node(config, clock, Spool(config, clock))


def follow_and_collect(node):
    for tier in Tier:
        with contextlib.closing(Tail(node, tier, Cursor(1), {}, Counter())) as tail:
            while not tail.caught_up:
                tail.read(last=True)
    list(slice_spool(node.spool.folder, node.clock, api.CollectRequest(since_ago_ns=10**18)))


def damaged_payload(chance, block):
    payload = block.payload()
    if chance.random() < 0.1:
        return damaged_bytes(chance, payload)
    if not (layout := LAYOUTS.get(block.kind)):
        lines = [json.loads(line) for line in payload.splitlines()]
        lines[place] = damaged_value(chance, lines[place := chance.randrange(len(lines))])
        return "\n".join(map(json.dumps, lines)).encode()
    rows = bytearray(payload)
    for _ in range(chance.choice((1, 1, 3, 30))):
        at = chance.randrange(0, len(rows), layout.struct.size)
        row, column = list(layout.struct.unpack_from(rows, at)), chance.randrange(len(layout.fields))
        small = layout.fields[column][1] in ("B", "H", NAME)
        row[column] = chance.randrange(45) if small else damaged_value(chance, row[column])
        with contextlib.suppress(struct.error):
            rows[at : at + layout.struct.size] = layout.struct.pack(*row)
    return bytes(rows)


def damaged_block(chance, block):
    """With a right checksum, as a writer with a bug would leave it."""
    header, payload = list(HEADER.unpack_from(block.raw)), block.payload()
    if chance.random() < 0.8:
        payload = damaged_payload(chance, block)
    stored = zstandard.compress(payload)
    header[4:6] = len(payload), len(stored)
    if payload == block.payload():
        column = chance.choice((1, 2, 3, 4, 6, 7))
        with contextlib.suppress(struct.error):
            odd = chance.choice((0, 1, 2, 3, *LAYOUTS)) if column <= 2 else damaged_value(chance, header[column])
            header = HEADER.unpack(HEADER.pack(*header[:column], odd, *header[column + 1 :]))
    body = HEADER.pack(*header) + stored
    return body + struct.pack("<I", zlib.crc32(body))


def test_no_segment_crashes_a_reader(tmp_path):
    cluster = Cluster(2)
    cluster[1].pauses, cluster[0].incidents = [(1, 0.3, "gc")], [(1.5, 1.6, Incident.SLEEP, "s3")]
    cluster[0].interface = cluster[1].interface = "eth0"
    (spool := tmp_path / "spool").mkdir()
    whole = {}
    for path in sorted(cluster.run(2).write(spool).iterdir()):
        rank, tier = path.stem.split("-")
        whole[spool / f"{tier}-{int(rank) + 1:010d}-1.seg"] = path.read_bytes()
        path.unlink()
    blocks = [(path, block) for path, data in whole.items() for block in segments.scan(data)]

    def trial(chance):
        for added in set(spool.iterdir()) - whole.keys():  # by the last trial's agent
            added.unlink()
        path, block = chance.choice(blocks)
        data = whole[path].replace(bytes(block.raw), damaged_block(chance, block))
        for each, content in (whole | {path: damaged_bytes(chance, data) if chance.random() < 0.1 else data}).items():
            each.write_bytes(content)
        follow_and_collect(node_in(tmp_path))
        with contextlib.suppress(InputError):
            explain_and_export(spool)

    for path, data in whole.items():
        path.write_bytes(data)
    assert "gc" in [stall.cause for stall in explain_and_export(spool).stalls]
    for_seeds(25, trial)


def test_a_clock_that_no_machine_can_have_is_left_out(tmp_path):
    encoder = segments.SegmentEncoder(segments.Head("id", "attic", "boot", Tier.HOST))
    (tmp_path / "a.seg").write_bytes(encoder.opening + encoder.rows(WALL, [(10**12, 0, -(2**63))]))
    with pytest.raises(InputError, match="make no sense"):
        explain_and_export(tmp_path)


def test_whatever_a_job_does_to_its_ring_can_be_stored_explained_and_exported(tmp_path):
    group = {"note": "group", "id": 1, "job": "j", "world": "w", "generation": 0, "name": "0", "backend": "gloo"}
    notes = [group | {"ranks": [0, 1], "rank": 0}, {"note": "label", "id": 2, "text": "forward"}]

    def write_events(chance, ring, now_ns):
        for number in range(chance.randrange(SLOTS * 3 // 2)):
            kind = chance.choice(list(Type)) if chance.random() < 0.4 else (Type.CALL, Type.DONE)[number % 2]
            op, (lap, at) = chance.choice((Op.ALL_REDUCE, Op.SEND, Op.RECV)), next(ring.slots)
            fields = [now_ns + number * 10**6, number * 10**5, 8, number // 2, number // 2, 1, 0, 7, 1, kind, op]
            EVENT.pack_into(ring.events, at, *fields, lap)
            with contextlib.suppress(struct.error, TypeError):
                if chance.random() < 0.1:
                    ring.events[at : at + EVENT.size] = EVENT.pack(*damaged_value(chance, fields), lap)

    def trial(chance):
        shutil.rmtree(tmp_path / "spool", ignore_errors=True)
        node, ring = node_in(tmp_path), RingWriter(SLOTS)
        followed = Followed(node, "1:1", 1, None, "traced", None)
        for note in notes:
            odd = damaged_value(chance, note) if chance.random() < 0.3 else note
            ring.add_note(**(odd if isinstance(odd, dict) else {}))
        if chance.random() < 0.2:
            os.pwrite(ring.fd, damaged_bytes(chance, os.pread(ring.fd, 24, 0), 4), 0)
        with contextlib.suppress(ValueError):
            followed._ring = RingReader(ring.fd)
        for turn in range(3):
            write_events(chance, ring, node.clock.boot_ns() - (3 - turn) * 10**8)
            if chance.random() < 0.3:
                os.pwrite(ring.fd, damaged_bytes(chance, ring.events[:] + b'{"note":', 4), EVENTS_AT)
            followed.drain(node.clock.boot_ns())
            node.record_wall()
            node.spool.flush()
        node.spool.close()
        if followed._ring:
            followed._ring.close()
        os.close(ring.fd)
        assert node.spool.status()["problems"] == []
        follow_and_collect(node_in(tmp_path))
        explain_and_export(tmp_path)

    for_seeds(40, trial)

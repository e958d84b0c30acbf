"""The key file, `collect` and the control API, against real agents."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.agent.clock import Clock
from stallscope.agent.control_slices import slice_spool
from stallscope.core import segments
from stallscope.core.control import control_pb2 as api
from stallscope.core.control.collect import _safe_name, collect
from stallscope.core.control.connect import remote_channel
from stallscope.core.control.control_pb2_grpc import ControlStub
from stallscope.core.control.credentials import TLS_NAME, create_key_file, load_credentials
from stallscope.core.control.states import PASS_NAME
from stallscope.core.errors import InputError
from stallscope.core.records import INCIDENT, PROCESS, SAMPLE, WALL, Tier
from support import stallscope, wait_for
from support.agents import read_rows, running_agent
from support.peers import SECOND_NS, LoopbackCluster, frozen, in_sync, states


@pytest.fixture
def cluster(tmp_path):
    with LoopbackCluster(tmp_path) as cluster:
        yield cluster


def test_init_makes_a_private_file_and_never_replaces_one(tmp_path):
    path = tmp_path / "new" / "cluster.key"
    assert stallscope("init", "--key-file", path).returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600
    text = path.read_bytes()
    again = stallscope("init", "--key-file", path)
    assert (again.returncode, path.read_bytes()) == (2, text)
    assert "exists already" in again.stderr


def test_a_key_file_survives_an_editor_and_damage_is_named(tmp_path):
    made = create_key_file(path := tmp_path / "cluster.key")
    text = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").strip())
    assert load_credentials(path).heartbeat_key == made.heartbeat_key
    for damaged, message in (
        (text[:-40], "not a whole"),
        (b"", "not a whole"),
        (text.replace(b"MI", b"MJ"), "damaged"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            load_credentials(path)


def test_the_pass_is_written_once_the_disk_takes_it(tmp_path):
    (obstacle := tmp_path / "state" / PASS_NAME).mkdir(parents=True)
    with running_agent(obstacle.parent) as agent:
        assert PASS_NAME in agent.status()["problems"][0]
        obstacle.rmdir()
        assert len(wait_for(lambda: obstacle.exists() and obstacle.read_text())) == 64


def test_collect_names_the_missing_and_brings_the_rest(cluster):
    a, b, c = cluster.start("a"), cluster.start("b", "a", node="../b"), cluster.start("c", "a")
    wait_for(lambda: in_sync(a, b, c))
    out = cluster.folder / "out"
    with frozen(c):
        wait_for(lambda: states(a)["c"] == "lost")
        collected = stallscope("collect", "--state-dir", a.state_dir, "--since", "10m", "-o", out, "--json")
    result = json.loads(collected.stdout)
    assert (collected.returncode, result["reached"]) == (0, ["a", "../b"])
    assert collected.stderr == "stallscope: c was not collected: it does not answer\n"
    heads = [segments.decode_head(next(segments.scan(path.read_bytes()))) for path in segments.find_segments(out)]
    assert {head.node for head in heads} == {"a", "../b"}


def test_collecting_again_appends_what_is_new_and_mends_what_was_lost(tmp_path):
    out = tmp_path / "out"
    with running_agent(tmp_path / "state", "--node", "alone") as agent:
        assert collect(agent.state_dir, out, 600).reached == ["alone"]
        [copy], [original] = segments.find_segments(out), segments.find_segments(agent.state_dir)
        had_bytes = copy.stat().st_size
        wait_for(lambda: original.stat().st_size > had_bytes)
        assert collect(agent.state_dir, out, 600).new_bytes == copy.stat().st_size - had_bytes > 0
        assert original.read_bytes().startswith(copy.read_bytes())

        os.truncate(copy, 10)
        collect(agent.state_dir, out, 600)
        assert copy.stat().st_size > had_bytes
        assert original.read_bytes().startswith(copy.read_bytes())
    with pytest.raises(InputError, match="no agent answers"):
        collect(agent.state_dir, out, 600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_who_cannot_read_the_key_collects_every_node():
    with tempfile.TemporaryDirectory() as folder, LoopbackCluster(Path(folder)) as cluster:
        os.chmod(folder, 0o777)
        a, b = cluster.start("a"), cluster.start("b", "a")
        wait_for(lambda: in_sync(a, b))
        script = f"""
import os, pathlib, concurrent.futures.thread
from stallscope.core.control.collect import collect
os.setuid(65534)
assert not os.access({str(cluster.key_file)!r}, os.R_OK)
print(collect(pathlib.Path({str(a.state_dir)!r}), pathlib.Path({folder!r}, "out"), 60).reached)
"""
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['a', 'b']\n"


def test_the_port_serves_only_callers_who_prove_the_key(cluster):
    cluster.start("a")
    address, key = f"127.0.0.1:{cluster.port('a')}", cluster.credentials
    with remote_channel(address, key) as channel:
        agent = ControlStub(channel)
        assert json.loads(agent.Status(api.StatusRequest(), timeout=60).json)["node"] == "a"
        with pytest.raises(grpc.RpcError, match="not a peer"):
            list(agent.Collect(api.CollectRequest(peer=address)))

    other = create_key_file(cluster.folder / "other.key")
    trusting = [(key.certificate_pem,), (key.certificate_pem, other.private_key_pem, other.certificate_pem)]
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
    channels = [grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options) for pems in trusting]
    for channel in (*channels, grpc.insecure_channel(address, options)):
        with channel, pytest.raises(grpc.RpcError) as refusal:
            ControlStub(channel).Status(api.StatusRequest(), timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


class LateClock(Clock):
    def boot_ns(self):
        return 1000 * SECOND_NS


def write_segment(path, tier, boot_id, *blocks):
    encoder = segments.SegmentEncoder(segments.Head(path.stem, "a", boot_id, tier))
    path.write_bytes(encoder.opening + b"".join(encoder.rows(layout, [row]) for layout, row in blocks))


def sliced(folder, since_s, cursors=None):
    """Writes the slice to `folder`/out, and returns the cursors."""
    (out := folder / "out").mkdir(exist_ok=True)
    cursors = dict(cursors or {})
    for piece in slice_spool(
        folder, LateClock(), api.CollectRequest(since_ago_ns=since_s * SECOND_NS, cursors=cursors)
    ):
        with (out / piece.name).open("wb" if piece.first else "ab") as file:
            file.write(piece.data)
        cursors[piece.name] = piece.cursor
    return cursors


def seconds(folder, layout):
    return [row["boot_ns"] // SECOND_NS for row in read_rows(folder / "out", layout)]


def test_a_slice_reaches_back_a_keyframe_further_in_the_host_tier_and_widens_on_request(tmp_path):
    boot_id, times_s = Clock().boot_id, (900, 935, 985, 995)
    samples = [(SAMPLE, (time_s * SECOND_NS, "signal", "device", 1.0, 0)) for time_s in times_s]
    long_gap = (INCIDENT, (100 * SECOND_NS, 996 * SECOND_NS, "peer.gap", "b", 0.0))
    write_segment(tmp_path / "host-1.seg", Tier.HOST, boot_id, *samples, long_gap)
    processes = [(PROCESS, (time_s * SECOND_NS, "source", *[0] * (len(PROCESS.fields) - 2))) for time_s in times_s]
    write_segment(tmp_path / "job-1.seg", Tier.JOB, boot_id, *processes)

    cursors = sliced(tmp_path, 10)
    assert [seconds(tmp_path, layout) for layout in (SAMPLE, INCIDENT, PROCESS)] == [[935, 985, 995], [100], [995]]
    sliced(tmp_path, 100, cursors)
    assert seconds(tmp_path, SAMPLE) == seconds(tmp_path, PROCESS) == list(times_s)


def test_a_slice_goes_on_into_the_boot_before(tmp_path):
    walls = [(WALL, (time_s * SECOND_NS, 0, 0)) for time_s in (5000, 5400, 5500)]
    for number, age_s in ((1, 9000), (2, 1200)):
        write_segment(path := tmp_path / f"host-{number}.seg", Tier.HOST, f"boot {number}", *walls)
        os.utime(path, (path.stat().st_mtime - age_s,) * 2)
    sliced(tmp_path, 1300)
    assert seconds(tmp_path, WALL) == [5400, 5500]


@given(
    st.lists(st.text() | st.sampled_from(["", ".", "..", "/etc", "a/b", "a_b", "-rf", "x" * 300, "a.seg"]), unique=True)
)
def test_names_from_the_network_become_distinct_plain_file_names(names):
    safe = [_safe_name(name) for name in names]
    assert len(set(safe)) == len(names)
    for name in safe:
        assert Path(name).name == name
        assert name[0] not in ".-"
        assert name.isprintable()
        assert len(name.encode()) < 128


def test_the_generated_code_matches_the_proto_file(tmp_path):
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    core, out = Path(api.__file__).parents[1], tmp_path / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-Istallscope/core={core}", f"--descriptor_set_out={out}"]
    subprocess.run([*protoc, api.DESCRIPTOR.name], check=True)
    [compiled] = FileDescriptorSet.FromString(out.read_bytes()).file
    for message in compiled.message_type:
        for field in (*message.field, *(field for nested in message.nested_type for field in nested.field)):
            field.ClearField("json_name")
    assert compiled == FileDescriptorProto.FromString(api.DESCRIPTOR.serialized_pb)

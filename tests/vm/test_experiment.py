"""An experiment on two real Linux machines: office runs it against a two-rank engine, and attic is changed."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import support
from stallscope.lab.engines import toy
from support import wait_for
from support.guest_cluster import PATIENCE_S, installed_guests, set_up_wifi, wait_until_joined

pytestmark = [pytest.mark.vm, pytest.mark.timeout(2400)]

PORT = 8080
FILE = f"""
url = "http://127.0.0.1:{PORT}"
model = "toy"
max_tokens = 16
trials = 1
baseline_seconds = 3
health_check = "systemctl is-active engine"
restart = "systemctl restart engine"
"""
# As `iwconfig wlan0 power timeout 30m`, which iw cannot do. After the default of 100 ms, and with a beacon every 100,
# power save costs this engine about a tenth, which an emulated CPU's noise can hide.
DOZE_SOON = """
import fcntl, socket, struct
SIOCSIWPOWER, IW_POWER_TIMEOUT = 0x8B2C, 0x2000
fcntl.ioctl(socket.socket(), SIOCSIWPOWER, struct.pack("16siBBH8x", b"wlan0", 30_000, 0, 0, IW_POWER_TIMEOUT))
"""


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests")
    # Later NumPy wheels need instructions that QEMU's default CPU lacks.
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--python-version=3.11"]
    subprocess.run([*install, "--target", folder / "extra", "numpy<2.4", "jinja2"], check=True)
    for script in (toy.__file__, Path(support.__file__).with_name("guest_engine.py")):
        shutil.copy(script, folder / "extra")
    extra = subprocess.check_output(["tar", "-C", folder / "extra", "--exclude=tests", "-c", "."])
    with installed_guests(folder, pulse=False) as (attic, office):
        attic.run("stallscope service install --allow-power holds,experiments")
        ranks = " ".join(f"{guest.address}:{PORT}" for guest in (office, attic))
        for rank, guest in ((1, attic), (0, office)):
            guest.put("/tmp/extra.tar", extra)
            # Rank 0 takes long enough for an idle radio to doze, as a large model's other layers do.
            guest.run(f"""
                mkdir /opt/extra; tar -C /opt/extra -xf /tmp/extra.tar
                systemd-run --unit=engine --property=Restart=always --nice=-15 python3 -S /opt/extra/guest_engine.py \
                    --rank {rank} --host 0.0.0.0 --port {PORT} --compute-ms {(120, 10)[rank]} {ranks}
            """)
            wait_for(lambda guest=guest: guest.succeeds("stallscope attach --unit engine"), PATIENCE_S)
        wait_until_joined(attic, office)
        yield attic, office


def experiment(office, changes, seconds, folder):
    """Its trials, by change. No sham may pass."""
    office.put("/root/experiment.toml", f"{FILE}changes = {json.dumps(changes)}\nseconds = {seconds}\n".encode())
    command = f"env PYTHONPATH=/opt/extra stallscope experiment experiment.toml --yes --json --seed 0 -o {changes[0]}"
    # Not polled, since each call would take a second of the CPU that the engine runs on.
    print(office.run(f"cd /root; timeout {3 * PATIENCE_S} {command} 2>&1 > report.json || true"))
    report = json.loads(office.run("cat /root/report.json"))
    office.get(f"/root/{changes[0]}", folder)
    for trial in report["trials"]:
        print({key: value for key, value in trial.items() if key != "tokens_ns"})
        assert (trial["node"], trial["emulated"]) == ("attic", False)
    assert [sham["passed"] for sham in report["shams"]] == [False, False]
    return {trial["change"]: trial for trial in report["trials"]}


def test_a_real_suspend_and_a_real_renegotiation_are_found(guests, tmp_path):
    attic, office = guests
    suspends = "cat /sys/power/suspend_stats/success"
    attic.run("echo deep > /sys/power/mem_sleep")
    attic.set_pulse(True)
    before, began_s = int(attic.run(suspends)), time.monotonic()
    trials = experiment(office, ["sleep", "renegotiation"], 6, tmp_path)
    halt_s, sleep = attic.longest_halt_s(began_s), trials["sleep"]
    attic.set_pulse(False)
    assert sleep["passed"], sleep["reason"]
    assert int(attic.run(suspends)) == before + 1
    assert sleep["transition_ns"] / 1e9 == pytest.approx(halt_s, abs=3)
    assert sleep["pause_ns"] > 4e9
    assert not attic.run("cat /sys/class/rtc/rtc0/wakealarm").strip()
    assert trials["renegotiation"]["passed"], trials["renegotiation"]["reason"]


def test_real_wifi_power_save_is_found_and_put_back(guests, tmp_path):
    attic, office = guests
    set_up_wifi(attic, beacon_tu=200)
    attic.run(f"python3 -c {shlex.quote(DOZE_SOON)}")
    # The access point takes over the cable, so that all of attic's traffic crosses the radio.
    attic.run(f"""
        ip link set eth0 netns ap
        ip -n ap link add home type bridge
        for port in eth0 wlan1; do ip -n ap link set $port master home up; done
        ip -n ap link set home up
        ip address add {attic.address}/24 dev wlan0
        iw dev wlan0 set power_save on
    """)
    office.run("ip neighbour flush all")
    wait_until_joined(attic, office)
    # A connection is recorded with the interface that it was made on.
    for guest in (attic, office):
        guest.run("systemctl restart engine")
    trial = experiment(office, ["wifi"], 10, tmp_path)["wifi"]
    assert "on" in attic.run("iw dev wlan0 get power_save").split()
    assert trial["passed"], trial["reason"]
    assert trial["dominant"] == "transport"

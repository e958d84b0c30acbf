"""Two guests with the built wheel installed as a service, and what tests do with them."""

import contextlib
import functools
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import wait_for
from support.guest_image import DEBIAN_PACKAGES, ROOT, TOOLS, VENV, guest_image
from support.guests import guest_pair

PATIENCE_S = 300
_KEY = "/root/cluster.key"
_WIFI = """
modprobe mac80211_hwsim radios=2
udevadm settle
ip netns add ap
iw phy $(cat /sys/class/net/wlan1/phy80211/name) set netns name ap
printf 'interface=wlan1\\nssid=home\\nhw_mode=g\\nchannel=1\\nbeacon_int={beacon_tu}\\n' > /run/hostapd.conf
ip netns exec ap hostapd -B /run/hostapd.conf >/dev/null 2>&1
ip -n ap address add 198.51.100.1/24 dev wlan1
ip address add 198.51.100.2/24 dev wlan0
ip link set wlan0 up
iw dev wlan0 set power_save off
"""


def build_wheel(folder):
    """From a copy, since a build leaves files in its tree, and takes in those of the build before."""
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "stallscope-demo")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, source], check=True)
    return next(folder.glob("*.whl"))


@functools.cache
def installed_tar():
    """What pip installs from the wheel, with bytecode. Emulated CPUs would take a minute over the same work."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "installed"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", target]
        subprocess.run([*install, build_wheel(Path(folder))], check=True)
        return subprocess.check_output(["tar", "-C", target, "--owner=0", "--group=0", "-c", "."])


@contextlib.contextmanager
def installed_guests(folder, pulse=True):
    """attic runs stallscope from /opt, and office from a home folder. Both have joined by the end of the set-up."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.fail(f"no {', '.join(missing)}: apt-get install {DEBIAN_PACKAGES}")
    installed = installed_tar()

    def install(guest, venv):
        guest.set_pulse(False)
        guest.put("/tmp/installed.tar", installed)
        guest.run(f"""
            [ {venv} = {VENV} ] || {{ chmod 700 /home/alice; mv {VENV} {venv}; }}
            cd {venv}/lib/python3*/site-packages
            tar -xf /tmp/installed.tar
            sed -i '1c #!{venv}/bin/python' bin/stallscope
            mv bin/stallscope {venv}/bin/
            ln -s {venv}/bin/stallscope /usr/local/bin/
            printf '#!/bin/sh\\nexec {venv}/bin/python "$@"\\n' > /usr/local/bin/job-python
            chmod +x /usr/local/bin/job-python
        """)

    def join(guest, peer):
        guest.run(f"stallscope service install --key-file {_KEY} --peer {peer.address}")

    with guest_pair(guest_image(), folder) as (attic, office), ThreadPoolExecutor() as both:
        list(both.map(install, (attic, office), (VENV, "/home/alice/venv")))
        attic.run(f"stallscope init --key-file {_KEY}")
        office.put(_KEY, attic.run(f"cat {_KEY}").encode())
        list(both.map(join, (attic, office), (office, attic)))
        wait_until_joined(attic, office)
        for guest in (attic, office) if pulse else ():
            guest.set_pulse(True)
        yield attic, office


def status(guest):
    def answer():
        time.sleep(0.5)  # it is polled, and each call takes a second of an emulated CPU
        said = json.loads(guest.run("stallscope status --json || true"))
        return "timed out" not in said.get("error", "") and said  # as it does on a busy host

    return wait_for(answer, PATIENCE_S)


def wait_until_joined(*guests):
    for guest in guests:
        wait_for(
            lambda guest=guest: [peer["state"] for peer in status(guest).get("peers", ())] == ["ready"], PATIENCE_S
        )


@contextlib.contextmanager
def job(guest, prefix=""):
    """An ordinary user's loop of marked steps, which keeps the node active."""
    script = "import time, stallscope.tracer as t\nwhile True:\n    with t.step(1): time.sleep(0.1)"
    unit = guest.start(f"exec {prefix} job-python -c {shlex.quote(script)}", user="alice")
    try:
        wait_for(lambda: any(process["events"] for process in status(guest)["processes"]), PATIENCE_S)
        yield unit
    finally:
        guest.run(f"systemctl kill --signal=KILL {unit}")


def set_up_wifi(guest, beacon_tu=100):
    """wlan0, at 198.51.100.2, joins an access point in the namespace "ap". Both radios are simulated by the kernel."""
    guest.run(_WIFI.format(beacon_tu=beacon_tu))
    connect = "iw dev wlan0 link | grep -q Connected || timeout 30 iw dev wlan0 connect -w home 2412"
    wait_for(lambda: guest.succeeds(f"{connect}; ip netns exec ap ping -c1 -w5 198.51.100.2"), PATIENCE_S)
    # A guest that the host starves misses beacons and leaves the network, and there is no supplicant.
    guest.start(f"while sleep 10; do {connect} || true; done")

"""The policy on a real kernel, logind and Wi-Fi stack. The tests share one guest, in order."""

import re
import shlex
import statistics
import time

import pytest

from support import wait_for
from support.guest_cluster import PATIENCE_S, installed_tar, job, set_up_wifi
from support.guest_image import VENV, guest_image
from support.guests import guest_pair

pytestmark = [pytest.mark.vm, pytest.mark.timeout(1800)]

UNIT = "stallscope-power.service"
LINGER_S = 20
_IDLE_ACTION = "/etc/systemd/logind.conf.d/idle.conf"


@pytest.fixture(scope="module")
def attic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests")
    installed = installed_tar()
    with guest_pair(guest_image(), folder) as (attic, office):
        office.process.kill()
        attic.put("/tmp/installed.tar", installed)
        attic.run(f"""
            tar -xf /tmp/installed.tar -C {VENV}/lib/python3*/site-packages
            cd /usr/local/bin
            printf '#!/bin/sh\\nexec {VENV}/bin/python "$@"\\n' > job-python
            printf '#!/bin/sh\\nexec job-python -m stallscope.cli "$@"\\n' > stallscope
            chmod +x job-python stallscope
            # Emulated CPUs on a busy host can be starved for minutes.
            mkdir -p /run/systemd/system/service.d
            printf '[Service]\\nTimeoutSec=900\\nWatchdogSec=0\\n' > /run/systemd/system/service.d/patience.conf
            stallscope service install --allow-power holds,wake_on_lan,network_cut,renegotiate,suspend
            echo deep > /sys/power/mem_sleep
        """)
        yield attic


@pytest.fixture(scope="module")
def radio(attic):
    set_up_wifi(attic)
    attic.run("iw dev wlan0 set power_save on")


def eventually(condition):
    return wait_for(lambda: condition() or time.sleep(0.5), PATIENCE_S)


def policy(guest, arguments):
    """Tried again, since a starved guest can take longer to answer than the command waits."""
    eventually(lambda: guest.succeeds(f"stallscope policy {arguments}"))


def power(guest, script):
    """Runs Python with `power`, a client of the guest's agent."""
    opening = "from stallscope.core.control.power import *\npower = PowerClient()\n"
    return guest.run(f"job-python -c {shlex.quote(opening + script)}")


def dozes(guest):
    return "on" in guest.run("iw dev wlan0 get power_save").split()


def inhibited(guest):
    return "A job needs this node" in guest.run("systemd-inhibit --list --mode=block --no-pager | cat")


def latency_us(guest):
    return int(guest.run("od -An -i /dev/cpu_dma_latency"))


def wifi_ms(guest):
    """From the access point, which keeps a dozing station's packets until its next beacon."""
    said = guest.run("ip netns exec ap ping -c 15 -i 0.37 198.51.100.2")
    return statistics.median(map(float, re.findall(r"time=([\d.]+)", said)))


def test_a_user_without_the_key_changes_nothing(attic):
    eventually(lambda: "key file" in attic.run("runuser -u alice -- stallscope policy apply --hold stay_awake || true"))
    direct = """
from pathlib import Path
from stallscope.agent.power.wire import *
from stallscope.core.control.power import Change, Operation
send_order(Path("/var/lib/stallscope-power"), Order(Hold("alice", "", (Change(Operation.STAY_AWAKE),), 60)), dict)
"""
    said = attic.run(f"runuser -u alice -- job-python -c {shlex.quote(direct)} 2>&1 || true")
    assert re.search("ConnectionResetError|BrokenPipeError", said), said
    assert not inhibited(attic)


def test_wifi_latency_goes_away_during_a_job_and_comes_back(attic, radio):
    policy(attic, "apply --hold wifi_power_save_off --hold cpu_latency")
    usual_us, before_ms = latency_us(attic), wifi_ms(attic)
    with job(attic):
        eventually(lambda: not dozes(attic))
        during_ms = wifi_ms(attic)
        assert latency_us(attic) == 20
    eventually(lambda: dozes(attic))
    after_ms = wifi_ms(attic)
    print(f"\nmedian ping: {before_ms:.1f} ms before the job, {during_ms:.1f} during it, {after_ms:.1f} after")
    assert during_ms * 2 < min(before_ms, after_ms)
    assert latency_us(attic) == usual_us


@pytest.mark.parametrize("victim", [UNIT, "stallscope.service"])
def test_a_kill_in_mid_job_puts_the_radio_back(attic, radio, victim):
    policy(attic, "apply --hold wifi_power_save_off")
    override = f"/run/systemd/system/{victim}.d"
    attic.run(f"mkdir -p {override}; printf '[Service]\\nRestart=no\\n' > {override}/a.conf; systemctl daemon-reload")
    with job(attic):
        eventually(lambda: not dozes(attic))
        attic.run(f"systemctl kill --signal=KILL {victim}")  # the guard too, which leaves only ExecStopPost
        eventually(lambda: dozes(attic))
        attic.run(f"rm -r {override}; systemctl daemon-reload; systemctl start {victim}")
        eventually(lambda: not dozes(attic))
    policy(attic, "release")
    eventually(lambda: dozes(attic))


def test_a_cut_ends_on_time_and_a_renegotiation_bounces_the_link(attic, radio):
    ping = "ip netns exec ap ping -c2 -W2 198.51.100.2"
    power(attic, 'power.begin("attic", Change(Operation.NETWORK_CUT, device="wlan0"), 30)')
    eventually(lambda: not attic.succeeds(ping))
    eventually(lambda: attic.succeeds(ping))
    changes = attic.run("cat /sys/class/net/eth0/carrier_changes")
    script = 'print(power.wait(power.begin("attic", Change(Operation.RENEGOTIATE), 1), 200).state)'
    assert power(attic, script) == "ended\n"
    eventually(lambda: attic.run("cat /sys/class/net/eth0/carrier_changes") != changes)


def test_an_adapter_that_refuses_wake_on_lan_is_reported(attic):
    assert not attic.succeeds("ethtool -s eth0 wol g")  # QEMU's e1000 lists it, and has no wake-up line
    eventually(lambda: "not supported" in attic.run("! stallscope policy apply --hold wake_on_lan"))
    policy(attic, "release")


def test_a_timed_suspend_ends_by_its_alarm(attic):
    since_s, before = time.monotonic(), int(attic.run("cat /sys/power/suspend_stats/success"))
    script = 'lease = power.wait(power.begin("attic", Change(Operation.SUSPEND), 10), 200)'
    assert power(attic, f"{script}\nprint(lease.state, lease.problems)") == "ended []\n"
    print(f"\nasked for 10 s, and the guest stood still for {attic.longest_halt_s(since_s):.1f} s")
    assert attic.run("cat /sys/power/suspend_stats/success /sys/class/rtc/rtc0/wakealarm") == f"{before + 1}\n"


def test_an_idle_suspend_is_refused_during_a_job_and_allowed_after_it(attic):
    policy(attic, f"apply --node attic --hold stay_awake --linger {LINGER_S}s")
    assert not inhibited(attic)
    with job(attic):
        eventually(lambda: inhibited(attic))
        attic.run(f"""
            mkdir -p $(dirname {_IDLE_ACTION})
            printf '[Login]\\nIdleAction=suspend\\nIdleActionSec=3\\n' > {_IDLE_ACTION}
            systemctl restart systemd-logind
            rm {_IDLE_ACTION}
        """)
        eventually(lambda: attic.run("journalctl -u systemd-logind --no-pager -o cat").count("System idle") >= 3)
        assert attic.qmp("query-status")["running"]
        ended_s = time.monotonic()
    eventually(lambda: attic.qmp("query-status")["status"] == "suspended")
    print(f"\nlogind suspended it {time.monotonic() - ended_s:.0f} s after the job, with a linger of {LINGER_S} s")
    assert time.monotonic() - ended_s > LINGER_S

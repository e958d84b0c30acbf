"""Time to a target loss under slowdowns and sleeps: with advice, without, and waiting for everyone.

    python benchmarks/diloco_lab.py TEXT [--severities 0 0.5 1] [--rounds 12] [--seeds 1 2 3]

The three trainers run at once on one lab cluster, so they meet the very same faults. Training is real; the GPUs'
speed, the sleeps and logind's notice of them are emulated. In each 20 s of the schedule, at severity S:

    from 1 s     attic, and the next time office, announces a sleep, and is suspended for 8 S seconds
    10 to 20 s   garage's GPU runs 1 + 3 S times slower

The target is the validation loss that waiting for everyone has after `--rounds` merges, which no fault changes.
"""

import argparse
import copy
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

TRAINERS = ("advice", "no advice", "waits for all")
PERIOD, STEP_S, CYCLE_S = 20, 0.05, 20


def agent():
    """`stallscope agent`, to which SIGUSR1 is logind's notice. It creates the file `let_go` when it lets go."""
    from stallscope.agent.sleep import SleepWatch
    from stallscope.cli.main import main

    start = SleepWatch.start

    def announce(watch):
        while signal.sigwait({signal.SIGUSR1}):
            watch._before_sleep()
            Path(os.environ["STALLSCOPE_STATE_DIR"], "let_go").touch()

    def started(watch):
        start(watch)
        threading.Thread(target=announce, args=(watch,), daemon=True).start()

    SleepWatch.start = started
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    main()


def learners(text, rank):
    """One node. For each line of its input, it ends its learners and forks those that the line names."""
    import torch
    import torch._dynamo

    from stallscope import tracer
    from stallscope.lab.silicon import Silicon
    from stallscope.schedulers.diloco import DiLoCo, Policy
    from stallscope.schedulers.training.building import build_optimizer, build_task
    from stallscope.schedulers.training.config import Config, Model

    def learn(trainer, peers, seed):
        def say(report):
            os.write(1, json.dumps(report | {"peers": peers}).encode() + b"\n")

        config, silicon = (
            Config(data=text, seed=seed, model=Model(layers=1, width=32, context=32, batch=8)),
            Silicon.of_this_node(),
        )
        task = build_task(config)
        options = {"policy": Policy(h_min=PERIOD, h_max=4 * PERIOD), "advice": trainer == "advice"}
        options |= {"policy": Policy.fixed(PERIOD), "patience_s": 3600} if trainer == "waits for all" else {}
        diloco = DiLoCo(task.model, build_optimizer(config, task), peers, rank, **options)
        # Beside the training, or a trainer would pay for the measurement at each of its merges.
        judge, judged = (
            ThreadPoolExecutor(1),
            build_task(replace(config, model=replace(config.model, batch=128))),
        )

        @torch.no_grad()
        def say_with_loss(report, weights):
            judged.model.load_state_dict(weights)
            say(report | {"loss": judged.validation_loss()})

        say({"trainer": trainer, "rank": rank, "ready": True})
        os.read(go, 1)
        for step in itertools.count():
            with tracer.stage("step"), silicon.compute("gpu", STEP_S):
                (loss := task.loss(rank, len(peers), step)).backward()
            if merge := diloco.step(loss):
                report = {"trainer": trainer, "rank": rank, "at_s": time.time(), "round": merge.round}
                report |= {"merged": merge.merged, "reason": merge.reason}
                if rank == 1:  # it never sleeps
                    judge.submit(say_with_loss, report, copy.deepcopy(task.model.state_dict()))
                else:
                    say(report)

    children, (go, let_go) = [], os.pipe()
    for order in map(json.loads, sys.stdin):
        if order == "go":
            os.write(let_go, bytes(len(children)))
            continue
        while children:
            os.kill(children[-1], signal.SIGKILL)
            os.waitpid(children.pop(), 0)
        for trainer, terms in order.items():
            children.append(os.fork())
            if not children[-1]:
                learn(trainer, *terms)


def disturb(nodes, severity, over):
    from stallscope.lab import faults

    began_s = time.monotonic()
    for cycle in itertools.count():

        def until(at_s, cycle=cycle):
            return over.wait(began_s + cycle * CYCLE_S + at_s - time.monotonic())

        if not severity or until(1):
            return
        sleeper = nodes[0 if cycle % 2 else 2]
        sleeper.agent.send_signal(signal.SIGUSR1)
        while not (sleeper.state_dir / "let_go").exists():
            time.sleep(0.02)
        (sleeper.state_dir / "let_go").unlink()
        with faults.suspend(sleeper):
            over.wait(8 * severity)
        until(10)
        with faults.clock_drop(nodes[1], 1 + 3 * severity, "gpu"):
            until(20)


def race(nodes, processes, reports, trainers, severity, seed, rounds, target, out):
    """The seconds that each trainer took, and the target."""
    from stallscope.lab.cluster import free_port

    def order(what):
        for process in processes:
            process.stdin.write(json.dumps(what).encode() + b"\n")
            process.stdin.flush()

    def wait_until(condition):
        deadline_s = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline_s, "stuck"
            time.sleep(0.05)

    def heard(trainer):
        """Learners of the race before may still have had a word."""
        return [report for report in reports if report["peers"] == peers[trainer]]

    def own(trainer):
        return [report for report in heard(trainer) if "loss" in report]

    def reached_s(trainer):
        return next((report["at_s"] - began_s for report in own(trainer) if report["loss"] <= target), None)

    def crossed_s(trainer):
        """As if the loss fell evenly between merges, which takes away what merging often gains by itself."""
        before, after = next(pair for pair in itertools.pairwise(own(trainer)) if pair[1]["loss"] <= target)
        share = (before["loss"] - target) / (before["loss"] - after["loss"])
        return before["at_s"] + share * (after["at_s"] - before["at_s"]) - began_s

    reports.clear()
    peers = {trainer: [f"{node.address}:{free_port()}" for node in nodes] for trainer in trainers}
    order({trainer: (peers[trainer], seed) for trainer in trainers})
    wait_until(lambda: sum("ready" in report for report in reports) == len(nodes) * len(trainers))
    over = threading.Event()
    faults = threading.Thread(target=disturb, args=(nodes, severity, over), daemon=True)
    began_s = time.time()
    order("go")
    faults.start()
    if target is None:
        wait_until(lambda: len(own("waits for all")) >= rounds)
        target = own("waits for all")[rounds - 1]["loss"]
    wait_until(lambda: all(map(reached_s, trainers)))
    over.set()
    faults.join()
    order({})
    for trainer in trainers:
        last = own(trainer)[-1]
        earlier = [each for each in heard(trainer) if each.get("at_s", 1e99) < last["at_s"] - 1]
        lost = sum(any(a > b for a, b in zip(each["merged"], last["merged"], strict=True)) for each in earlier)
        reasons = {each["reason"] for each in own(trainer)}
        print(f"  {trainer:14}{reached_s(trainer):6.1f} s ({crossed_s(trainer):.1f} between merges)", end="")
        print(f"  steps {last['merged']}, {lost} merges lost; {sorted(reasons)}")
        if out:
            with (out / "merges.jsonl").open("a") as file:
                for each in own(trainer):
                    print(
                        json.dumps(each | {"at_s": each["at_s"] - began_s, "severity": severity, "seed": seed}),
                        file=file,
                    )
    return {trainer: (reached_s(trainer), crossed_s(trainer)) for trainer in trainers}, target


def main():
    from stallscope.lab.cluster import Cluster
    from stallscope.lab.hardware import Machine

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=os.path.abspath)
    parser.add_argument("--severities", type=float, nargs="+", default=[0, 0.5, 1])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="of the weights and the batches")
    parser.add_argument("--waiting", type=int, default=99, help="for how many seeds the slowest trainer meets faults")
    parser.add_argument("--out", type=Path, help="keep the recording, the logs and each merge here")
    options = parser.parse_args()
    own, reports, targets = [sys.executable, os.path.abspath(__file__)], [], {}

    def read(process):
        for line in process.stdout:
            reports.extend([json.loads(line)] if line.startswith(b"{") else [])

    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(options.out or Path(folder), [Machine(gpu=True)] * 3) as cluster,
    ):
        pipes, processes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []
        for rank, node in enumerate(cluster.nodes):
            node.agent = node.spawn([*own, "agent", *cluster.agent_flags(node)], log="agent")
            processes.append(
                node.spawn([*own, "learners", options.text, rank], {"OMP_NUM_THREADS": "1"}, "rank", **pipes)
            )
            threading.Thread(target=read, args=(processes[-1],), daemon=True).start()
        cluster.start_agents()
        races = {severity: [] for severity in options.severities}
        for seed, severity in itertools.product(options.seeds, options.severities):
            print(f"seed {seed}, severity {severity}", flush=True)
            trainers = TRAINERS if seed not in targets or seed in options.seeds[: options.waiting] else TRAINERS[:2]
            terms = (trainers, severity, seed, options.rounds, targets.get(seed), options.out)
            times_s, targets[seed] = race(cluster.nodes, processes, reports, *terms)
            races[severity].append(times_s)
    summarise(races)


def summarise(races):
    for (severity, own), trainer in itertools.product(races.items(), TRAINERS):
        if not any(trainer in each for each in own):
            continue
        print(f"severity {severity}, {trainer}:", end="")
        for way, name in enumerate(("at a merge", "between merges")):
            times_s = [(each[trainer][way], each["advice"][way]) for each in own if trainer in each]
            ratios = [other_s / advised_s for other_s, advised_s in times_s]
            print(
                f"  {name} {statistics.fmean(other_s for other_s, _ in times_s):.1f} s,",
                f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f});",
                end="",
            )
        print()


if __name__ == "__main__":
    if sys.argv[1:2] == ["agent"]:
        agent()
    elif sys.argv[1:2] == ["learners"]:
        learners(sys.argv[2], int(sys.argv[3]))
    else:
        main()

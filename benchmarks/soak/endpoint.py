"""An OTLP receiver on its node's loopback, which notes each step that arrives. Lines on its input make it flap."""

import contextlib
import os
import sys

import grpc

from support.otlp import Receiver


def main(protocol, arrivals_path, forgetful):
    def note(spans):
        for kept in (receiver.spans, receiver.metrics, receiver.headers, receiver.paths):
            kept.clear()
        steps = [span.attributes for span in spans if span.name == "step"]
        lines = [f"{step['process.pid']} {step['stallscope.step']}\n" for step in steps]
        os.write(arrivals, "".join(lines[1:] if forgetful == "True" else lines).encode())

    arrivals = os.open(arrivals_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    receiver = Receiver(protocol, forward=note)
    busy = grpc.StatusCode.UNAVAILABLE if protocol == "grpc" else (503, {})
    with contextlib.ExitStack() as serving:
        serving.enter_context(receiver)
        print(receiver.url, flush=True)
        for line in sys.stdin:
            match line.strip():
                case "close":
                    serving.close()
                case "open":
                    serving.enter_context(receiver)
                case "refuse":
                    receiver.answers += [busy] * 3
            print("done", flush=True)


main(*sys.argv[1:])

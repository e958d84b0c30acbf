"""Ranks as real processes, forked from one that has imported torch already."""

import functools
import inspect
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import traceback

_context = multiprocessing.get_context("forkserver")
# An optimizer's first use imports torch._dynamo, which costs as much as torch.
_context.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "pytest", "hypothesis.strategies"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Rank:
    """Calls a test file's top-level function in a new process. Arguments and result are pickled."""

    def __init__(self, function, *args, env=None, **keywords):
        self._results, sender = _context.Pipe(duplex=False)
        call = (inspect.getfile(function), function.__name__, pickle.dumps((args, keywords)))
        self.process = _context.Process(target=_main, args=(*call, {**os.environ, **(env or {})}, sender), daemon=True)
        self.process.start()
        sender.close()

    def result(self, timeout_s=120):
        assert self._results.poll(timeout_s), "the rank is stuck"
        failure, value = pickle.loads(self._results.recv_bytes())
        assert not failure, failure
        return value

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


def rank_environment(rank, world_size, port):
    """As torchrun sets it."""
    return {"RANK": str(rank), "WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def run_ranks(function, world_size, *args, group=True, timeout_s=120, **keywords):
    """The results of `function(rank, *args)`. With `group`, the default gloo group is ready when it is called."""
    port = free_port()
    ranks = [
        Rank(function, rank, *args, **keywords, env=rank_environment(rank, world_size, port) | {"GROUP": str(group)})
        for rank in range(world_size)
    ]
    try:
        return [rank.result(timeout_s) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def _main(path, name, arguments, environment, results):
    import torch

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        args, keywords = pickle.loads(arguments)
        call = functools.partial(runpy.run_path(path)[name], *args, **keywords)
        if os.environ.get("GROUP") == "True":
            torch.distributed.init_process_group("gloo")
        outcome = (None, call())
    except BaseException:
        outcome = (traceback.format_exc(), None)
        traceback.print_exc()  # the test may be waiting for another rank, which waits for this one
    results.send_bytes(pickle.dumps(outcome))
    if os.environ.get("GROUP") == "True" and not outcome[0]:
        signal.pause()  # its peers may still be reading from it
    os._exit(0)

"""Gateways for tests and benchmarks, and a replica that does as each request says."""

import contextlib
import http.client
import http.server
import json
import re
import select
import socket
import subprocess
import threading

from support import STALLSCOPE, wait_for


class Gateway:
    """`stallscope gateway` in a process of its own, until the end of the `with` block."""

    def __init__(self, folder, *flags):
        self._log = folder / "gateway.log"
        own = ["--listen", 0, "--memory", folder / "memory.json", "--state-dir", folder / "no-agent"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([STALLSCOPE, "gateway", *map(str, (*own, *flags))], stderr=log)

    def __enter__(self):
        wait_for(lambda: "listening" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.url, port = re.search(r"listening on (\S+:(\d+)/v1)", self.log()).groups()
        self.port = int(port)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            assert self.process.wait(60) == 0, self.log()
        finally:
            self.process.kill()
        assert "Traceback" not in self.log(), self.log()

    def log(self):
        return self._log.read_text()

    def send(self, body=None, path="/v1/chat/completions", **headers):
        """The connection, on which to call getresponse."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, named)
        return connection

    def status(self):
        return json.load(self.send(path="/health").getresponse())

    def states(self):
        return [replica["state"] for replica in self.status()["replicas"]]


def event(**delta):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n"


class ScriptedReplica:
    """A request's "scripts" hold one list of steps for each attempt, whichever replica gets it.

    A step is a status to answer with, "drop" (the connection), "wait" (for `gate`), "end", or else text to stream.
    """

    def __init__(self, name, attempts):
        self.name, self.attempts, self.health = name, attempts, 200
        self.model, self.key = "scripted", None
        self.gate, self.abandoned = threading.Event(), threading.Event()
        self.port = 0
        self.start()

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.replica, self._server.connections = self, []
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        replica = self.server.replica
        if self.path == "/health":
            self._whole(replica.health, {})
        elif replica.key and self.headers["Authorization"] != f"Bearer {replica.key}":
            self._whole(401, {})
        else:
            self._whole(200, {"data": [{"id": replica.model}]})

    def do_POST(self):
        replica, begun = self.server.replica, False
        self.server.connections.append(self.connection)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        scripts = request.get("scripts", [[event(content=replica.name), "end"]])
        script = scripts[min(len(replica.attempts), len(scripts) - 1)]
        replica.attempts.append((replica.name, self.headers))
        for step in script:
            if step == "wait":
                while not replica.gate.wait(0.2):
                    if select.select([self.connection], [], [], 0)[0]:
                        replica.abandoned.set()
                        raise ConnectionResetError
            elif step == "drop":
                raise ConnectionResetError
            elif isinstance(step, int):
                return self._whole(step, {"choices": [{"message": {"content": replica.name}}]})
            else:
                if not begun:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                begun, data = True, b"data: [DONE]\n\n" if step == "end" else step.encode()
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
        return None

    def _whole(self, status, answer):
        data = json.dumps(answer).encode()
        head = (
            f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nSet-Cookie: a=b\r\nContent-Length: {len(data)}"
        )
        self.wfile.write(f"{head}\r\n\r\n".encode() + data)

    def log_message(self, *_):
        pass

"""The official client, through the gateway, against real llama-server replicas from conda-forge."""

import contextlib
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import openai
import pytest

from stallscope.lab import engines
from support import wait_for
from support.agents import free_port
from support.gateways import Gateway

pytestmark = [pytest.mark.llama, pytest.mark.timeout(3600)]
CACHE = Path(__file__).parents[2] / ".cache"
ROLES = [["--alias", "smol"]] * 2 + [["--alias", "vectors", "--embeddings", "--pooling", "mean"]]
KEY = "a-key-of-the-replicas"
ASK = {"model": "smol", "temperature": 0, "max_tokens": 8, "messages": [{"role": "user", "content": "Count to ten."}]}
ASK["extra_body"] = {"cache_prompt": False}  # a cached prompt is rounded differently, and may get another answer


@pytest.fixture(scope="module")
def command():
    server, model = CACHE / "llama-conda/bin/llama-server", CACHE / "llama/model.gguf"
    if not server.exists():
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is needed to install conda-forge's llama.cpp")
        install = ["micromamba", "create", "-qy", "-p", server.parents[1], "-c", "conda-forge", "llama.cpp=*=cpu*"]
        subprocess.run(install, check=True)
    if not model.exists():
        subprocess.run([Path(engines.__file__).with_name("build-llama.sh"), sys.executable, model.parent], check=True)
    return [server, "--model", model, "--threads", 1, "--ctx-size", 2048, "--parallel", 2]


def healthy(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def test_the_official_client_streams_or_not_and_outlasts_a_replica(command, tmp_path):
    with contextlib.ExitStack() as stack:
        ports, servers = [free_port() for _ in ROLES], []
        for port, role in zip(ports, ROLES, strict=True):
            log = stack.enter_context((tmp_path / f"{port}.log").open("wb"))
            arguments = list(map(str, [*command, *role, "--port", port]))
            server = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, "LLAMA_API_KEY": KEY})
            stack.callback(stack.enter_context(server).kill)
            servers.append(server)
        flags = [flag for port in ports for flag in ("--replica", f"127.0.0.1:{port},slots=2")]
        gateway = stack.enter_context(Gateway(tmp_path, *flags))
        client = openai.OpenAI(base_url=gateway.url, api_key=KEY, max_retries=0)
        for port in ports:
            wait_for(lambda port=port: healthy(port), 600)
        vectors = client.embeddings.create(model="vectors", input=["one", "and two"])
        assert [len(each.embedding) for each in vectors.data] == [576, 576]
        assert [model.id for model in client.models.list()] == ["smol", "vectors"]

        whole = client.chat.completions.create(**ASK)
        chunks = list(client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True}))
        streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        assert streamed == whole.choices[0].message.content != ""
        assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
        assert any(
            chunk.choices[0].text
            for chunk in client.completions.create(model="smol", prompt="1 2", max_tokens=2, stream=True)
        )
        events = list(client.responses.create(model="smol", input="Hello", max_output_tokens=2, stream=True))
        assert events[-1].type in ("response.completed", "response.incomplete")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(**ASK)

        wait_for(lambda: gateway.states() == ["ready"] * 3, 600)
        endless = ASK | {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
        raw = client.chat.completions.with_raw_response.create(**endless)
        stream = raw.parse()
        next(stream)
        servers[int(raw.headers["X-Stallscope-Replica"])].kill()
        with pytest.raises(openai.APIError, match="the answer is incomplete"):
            list(stream)
        assert client.chat.completions.create(**ASK).choices[0].message.content == streamed
    assert KEY not in gateway.log()

"""The real command, before two scripted replicas, with no agent."""

import json
import socket
from pathlib import Path

import openai
import pytest

from support import stallscope, wait_for
from support.gateways import Gateway, ScriptedReplica, event

SECRET = "sk-not-for-the-log"
ROLE, HELLO, WORLD = event(role="assistant"), event(content="hello "), event(content="world")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    attempts = []
    replicas = [ScriptedReplica(name, attempts) for name in "ab"]
    flags = ["--replica", f"{replicas[0].url},models=both+first", "--replica", f"{replicas[1].url}/v1,models=both"]
    with Gateway(tmp_path_factory.mktemp("gateway"), *flags, "--max-body-mib", 1) as gateway:
        gateway.replicas, gateway.attempts = replicas, attempts
        yield gateway
    assert SECRET not in gateway.log()
    for replica in replicas:
        replica.stop()


@pytest.fixture
def gateway(running):
    running.attempts.clear()
    for replica in running.replicas:
        replica.gate.clear()
        replica.abandoned.clear()
    yield running
    for replica in running.replicas:
        replica.gate.set()
    wait_for(lambda: [(each["state"], each["running"]) for each in running.status()["replicas"]] == [("ready", 0)] * 2)


@pytest.fixture(scope="module")
def client(running):
    return openai.OpenAI(base_url=running.url, api_key=SECRET, max_retries=0)


def chat(client, *scripts, model="both", stream=True, **options):
    extra = {"scripts": scripts}
    return client.chat.completions.create(model=model, messages=[], stream=stream, extra_body=extra, **options)


def text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_the_official_client_works_and_its_credentials_reach_the_replica(gateway, client):
    assert text(chat(client, [ROLE, HELLO, WORLD, "end"])) == "hello world"
    assert chat(client, [200], model="first", stream=False).choices[0].message.content == "a"
    assert [model.id for model in client.models.list()] == ["both", "first"]
    assert client.models.retrieve("first").id == "first"
    assert [headers["Authorization"] for _, headers in gateway.attempts] == [f"Bearer {SECRET}"] * 2
    gateway.send({"model": "first", "scripts": [[200]]}).getresponse().read()
    assert not {"Authorization", "Cookie"} & set(gateway.attempts[-1][1])


def test_a_request_goes_only_to_a_replica_that_lists_its_model(tmp_path):
    replicas = [ScriptedReplica(name, []) for name in "ab"]
    for replica in replicas:
        replica.model, replica.key = f"of/{replica.name}", SECRET
    with Gateway(tmp_path, *(flag for replica in replicas for flag in ("--replica", replica.url))) as gateway:
        client = openai.OpenAI(base_url=gateway.url, api_key=SECRET, max_retries=0)

        def answerers(model):
            return {chat(client, [200], model=model, stream=False).choices[0].message.content for _ in range(4)}

        assert (answerers("of/b"), answerers("of/a")) == ({"b"}, {"a"})
        assert client.models.retrieve("of/b").id == "of/b"
        with pytest.raises(openai.NotFoundError, match="they have of/a, of/b"):
            answerers("gpt")
        replicas[0].health, replicas[0].model = 503, "new"  # it restarts with another model
        wait_for(lambda: gateway.states()[0] == "down")
        replicas[0].health = 200
        wait_for(lambda: gateway.states()[0] == "ready")
        assert answerers("new") == {"a"}
    for replica in replicas:
        replica.stop()


def test_events_pass_unchanged_however_they_are_cut(gateway):
    stream = ": ping\r\n\r\n" + (ROLE + HELLO + WORLD).replace("\n", "\r\n") + "data: [DONE]\r\n\r\n"
    pieces = [stream[start : start + 7] for start in range(0, len(stream), 7)]
    assert gateway.send({"stream": True, "scripts": [pieces]}).getresponse().read().decode() == stream


@pytest.mark.parametrize(
    "failure", [["drop"], [ROLE, "drop"], [ROLE], [HELLO[:20], "drop"], [501], [503], ['data: {"error": "no"}\n\n']]
)
def test_a_failure_before_the_first_token_is_retried(gateway, client, failure):
    assert text(chat(client, failure, [WORLD, "end"])) == "world"
    assert len(gateway.attempts) == 2


@pytest.mark.parametrize("ending", [["drop"], [WORLD[:20], "drop"], []])
def test_a_failure_after_it_is_an_error_and_nothing_is_repeated(gateway, client, ending):
    stream = chat(client, [HELLO, *ending], [WORLD, "end"])
    assert next(stream).choices[0].delta.content == "hello "
    with pytest.raises(openai.APIError, match="the answer is incomplete"):
        next(stream)
    assert len(gateway.attempts) == 1


@pytest.mark.parametrize(("script", "status", "attempts"), [([401], 401, 1), ([500], 500, 2), (["drop"], 502, 4)])
def test_an_error_that_retries_cannot_mend_reaches_the_client(gateway, client, script, status, attempts):
    with pytest.raises(openai.APIStatusError) as error:
        chat(client, script)
    assert (error.value.status_code, len(gateway.attempts)) == (status, attempts)


def test_a_late_first_token_is_hedged_and_the_loser_cancelled(gateway, client):
    assert text(chat(client, [HELLO, "end"])) == "hello "
    gateway.attempts.clear()
    assert text(chat(client, [ROLE, "wait", HELLO, "end"], [WORLD, "end"])) == "world"
    assert {name for name, _ in gateway.attempts} == {"a", "b"}
    wait_for(lambda: any(replica.abandoned.is_set() for replica in gateway.replicas))


@pytest.mark.parametrize("script", [["wait"], [HELLO, "wait"]])
def test_a_client_that_leaves_cancels_the_work(gateway, script):
    connection = gateway.send({"model": "first", "stream": True, "scripts": [script]})
    wait_for(lambda: gateway.attempts)
    connection.close()
    wait_for(gateway.replicas[0].abandoned.is_set)


def test_an_impossible_deadline_is_refused_without_troubling_a_replica(gateway, client):
    for _ in range(5):
        text(chat(client, [HELLO, "end"], model="first"))
    with pytest.raises(openai.RateLimitError) as error:
        chat(client, [HELLO, "end"], model="first", extra_headers={"X-Stallscope-Deadline": "0.001ms"})
    assert (error.value.code, error.value.response.headers["Retry-After"]) == ("deadline", "1")
    assert len(gateway.attempts) == 5


def test_a_deadline_that_passes_ends_the_request(gateway):
    response = gateway.send({"scripts": [["wait"]]}, "/v1/embeddings", X_Stallscope_Deadline="0.3").getresponse()
    assert response.status in (429, 504)
    assert json.load(response)["error"]["code"] == "deadline"


def test_a_request_outlasts_the_restart_of_its_only_replica(gateway):
    first = gateway.replicas[0]
    first.health = 503  # as while it loads the model
    connection = gateway.send({"model": "first", "scripts": [[503], [200]]})
    wait_for(lambda: gateway.status()["waiting"])
    first.health = 200
    assert connection.getresponse().status == 200


def test_200_streams_stay_open_together(gateway):
    connections = [gateway.send({"stream": True, "scripts": [[HELLO, "wait", WORLD, "end"]]}) for _ in range(200)]
    responses = [connection.getresponse() for connection in connections]
    assert sum(replica["running"] for replica in gateway.status()["replicas"]) == 200
    for replica in gateway.replicas:
        replica.gate.set()
    assert {response.read().decode() for response in responses} == {f"{HELLO}{WORLD}data: [DONE]\n\n"}


@pytest.mark.parametrize(
    ("body", "options", "status", "words"),
    [
        (b"{", {}, 400, "not a request in JSON"),
        (b"", {}, 400, "not a request in JSON"),
        ({"messages": 3}, {}, 400, "$.messages"),
        (b'{"x": ' + b"[" * 100_000, {}, 400, "nested too deeply"),
        ({}, {"X_Stallscope_Deadline": "soon"}, 400, "such as 2.5"),
        ({"model": "other"}, {}, 404, "both, first"),
        ({}, {"path": "/v1/../slots"}, 404, "the gateway serves"),
        ({"prompt": "x" * (1 << 20)}, {}, 413, "larger than 1 MiB"),
        ([b" " * 600_000] * 2, {}, 413, "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_bad_requests_are_told_why(gateway, body, options, status, words):
    response = gateway.send(body, **options).getresponse()
    assert response.status == status
    assert words in json.load(response)["error"]["message"]
    assert not gateway.attempts


def test_a_malformed_request_is_not_logged(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"GET /health HTTP/1.1\r\nAuthorization Bearer {SECRET}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert SECRET not in gateway.log()


def test_it_is_on_loopback_and_without_torch(gateway):
    assert gateway.url.startswith("http://127.0.0.1:")
    assert "libtorch" not in Path(f"/proc/{gateway.process.pid}/maps").read_text()


def test_a_file_of_another_kind_stops_it_with_one_message(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    done = stallscope("gateway", "--replica", "127.0.0.1:1", "--memory", notes, "--listen", 0)
    assert (done.returncode, done.stderr.count("\n"), notes.read_text()) == (2, 1, "mine")

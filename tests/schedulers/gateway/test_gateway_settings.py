import pytest

from stallscope.core.errors import InputError
from stallscope.schedulers.gateway.catalogue import Catalogue, having
from stallscope.schedulers.gateway.protocol import Sign, read_question, signs
from stallscope.schedulers.gateway.settings import ReplicaSettings, parse_listen, parse_replica, parse_seconds


@pytest.mark.parametrize(
    "text",
    [
        "http://office:8080,nodes=office+attic,slots=4",
        "office:8080/v1/, Nodes = office + attic, slots = 4,",
        "HTTP://Office:8080/,node=office,node=attic,slots=4",
    ],
)
def test_a_replica_as_people_type_it(text):
    assert parse_replica(text) == ReplicaSettings("http://office:8080", ("office", "attic"), (), 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must begin"),
        ("ftp://office", "must begin"),
        ("office:http", "must begin"),
        ("office:8080 nodes=attic", "must begin"),
        ("http://me:secret@office", "takes no password"),
        ("office,nodes=office,attic", "'attic' is not nodes=A"),
        ("office,slots=0", "from 1 to"),
    ],
)
def test_a_wrong_replica_is_told_why(text, words):
    with pytest.raises(InputError, match=words):
        parse_replica(text)


def test_times_and_addresses():
    assert [parse_seconds(text, "") for text in ("2.5", "500 ms", "2M", "1e-3")] == [2.5, 0.5, 120, 0.001]
    assert [parse_listen(text) for text in ("80", ":80", "[::1]:80")] == [("127.0.0.1", 80)] * 2 + [("::1", 80)]
    for text in ("0", "-1", "nan", "1,5", "1e999"):
        with pytest.raises(InputError):
            parse_seconds(text, "")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('{"choices": [{"delta": {"role": "assistant", "content": null}}]}', []),
        ('{"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}', [Sign.TOKEN]),
        ('{"choices": [{"text": "a", "finish_reason": "length"}]}', [Sign.TOKEN, Sign.END]),
        ('{"choices": [], "usage": {}}', []),
        ('{"type": "response.created", "response": {"error": null}}', []),
        ('{"type": "response.output_text.delta", "delta": "a"}', [Sign.TOKEN]),
        ('{"type": "response.completed"}', [Sign.END]),
        ("anything else", [Sign.TOKEN]),
    ],
)
def test_what_counts_as_a_token(data, expected):
    assert list(signs(f"event: x\ndata: {data}\n\n".encode())) == expected


@pytest.mark.parametrize(
    ("model", "lists", "expected"),
    [
        ("a", ["a", "b", "ab"], [0, 2]),
        ("a", ["a", "", None], [0, 1]),
        ("other", ["a", "a", None], [0, 1, 2]),
        ("other", ["a", "b", None], [2]),
        (None, ["a", "b"], [0, 1]),
    ],
)
def test_who_may_get_a_model(model, lists, expected):
    """A letter is a model. None has not been asked yet."""
    catalogues = [Catalogue("", ()) for _ in lists]
    for catalogue, names in zip(catalogues, lists, strict=True):
        catalogue.names, catalogue.unlisted = frozenset(names or ()), names == ""
    assert having(model, catalogues) == [catalogues[place] for place in expected]


def test_a_body_as_windows_saves_it_means_the_same():
    body = b'{"stream": true,\r\n"max_tokens": 20.0, "messages": [{"content": "Hello"}]}'
    plain, marked = (read_question("/v1/chat/completions", mark + body) for mark in (b"", b"\xef\xbb\xbf"))
    assert (marked.stream, marked.max_tokens, marked.prefixes) == (True, 20, plain.prefixes)


def test_a_million_messages_are_not_taken_apart():
    question = read_question("/v1/chat/completions", b'{"stream": true, "messages": [%b{}]}' % (b"{} ," * 10**6))
    assert (question.stream, question.prompt_tokens // 1000, question.prefixes) == (True, 1000, ())


def test_a_picture_does_not_count_by_its_encoding():
    body = b'{"messages": [{"content": "data:image/png;base64,%b"}]}' % (b"A" * 400_000)
    assert read_question("/v1/chat/completions", body).prompt_tokens < 2000

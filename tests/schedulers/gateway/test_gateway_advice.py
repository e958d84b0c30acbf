"""What the gateway does on advice: with a real agent, and with scripted advice on a clock that skips every wait."""

import asyncio
import contextlib
import json
import signal

import aiohttp
import pytest
from aiohttp import web

from stallscope.core.control.advice import Advisor, NodeAdvice, NodeState
from stallscope.core.records import EVENT
from stallscope.schedulers.gateway.app import Front
from stallscope.schedulers.gateway.fleet import Fleet
from stallscope.schedulers.gateway.settings import ReplicaSettings, Settings
from stallscope.tracer.events import Type
from support import announcing, wait_for
from support.agents import running_agent
from support.gateways import Gateway, ScriptedReplica, event
from support.skipping_loop import SkippingLoop


def test_with_a_real_agent_it_reports_marks_and_drains(tmp_path):
    attempts = []
    here, there = (ScriptedReplica(name, attempts) for name in ("here", "there"))
    flags = ["--replica", f"{here.url},models=both+here", "--replica", f"{there.url},nodes=shed,models=both"]
    with (
        running_agent(tmp_path / "agent", "--node", "attic", command=announcing.COMMAND) as agent,
        Advisor(agent.state_dir) as advisor,
        Gateway(tmp_path, *flags, "--state-dir", agent.state_dir) as gateway,
    ):
        wait_for(lambda: advisor.local().serving_pressure == 0)
        script = [event(content="a"), "wait", event(content="b"), "end"]
        running = gateway.send({"model": "here", "stream": True, "scripts": [script]}).getresponse()
        wait_for(lambda: (advisor.local().serving_pressure or 0) >= 0.5)
        agent.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: gateway.states()[0] == "draining")
        for _ in range(3):
            assert b"there" in gateway.send({"model": "both", "stream": True}).getresponse().read()
        here.gate.set()
        assert running.read().endswith(b"[DONE]\n\n")
    events = agent.rows(EVENT)
    assert [row["seq"] >> 24 for row in events if row["type"] == Type.REQUEST_BEGIN] == [0, 1, 1, 1]
    assert sum(row["type"] == Type.TOKEN for row in events) == 5
    here.stop()
    there.stop()


class Home:
    """Replica N spans the nodes frontN and backN. A token takes 0.1 s, and none comes while either is away."""

    def __init__(self):
        self.advice, self.held, self.woken, self.served = {}, [], [], []
        self.away, self.wakes, self.prompt_s = set(), True, 0.0

    def tell(self, node, state, slowdown=None):
        self.advice[node] = NodeAdvice(node, state, slowdown)
        (self.away.add if state in (NodeState.ASLEEP, NodeState.LOST) else self.away.discard)(node)

    def nodes(self):
        return self.advice

    def wait_for_change(self, timeout_s):
        return True

    @contextlib.contextmanager
    def hold(self, nodes, reason):
        self.held.append(nodes)
        yield
        self.held.remove(nodes)

    def wake(self, node):
        self.woken.append(node)
        if self.wakes:
            asyncio.get_running_loop().call_later(7, self.tell, node, NodeState.WARMING_UP)
        return self.wakes

    async def answer(self, request):
        number = request.path[1]
        if request.method == "GET":
            return web.json_response({"total_slots": 2, "data": [{"id": "smol"}]})
        self.served.append(int(number))
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(self.prompt_s)
        for _ in range((await request.json())["max_tokens"]):
            await asyncio.sleep(0.1)
            while self.away & {f"front{number}", f"back{number}"}:
                await asyncio.sleep(0.1)
            await response.write(event(content="word").encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    async def ask(self, tokens=3, chat=(), **headers):
        """The words that came, and the error's code if there was one."""
        body = {"stream": True, "max_tokens": tokens, "messages": chat}
        async with self.client.post("/v1/chat/completions", json=body, headers=headers) as response:
            text = await response.text()
        assert response.ok or "Retry-After" in response.headers
        error = json.loads(text.rpartition("data: ")[2])["error"]["code"] if "error" in text else None
        return text.count("word"), error


@pytest.fixture
def play(tmp_path):
    async def listen(stack, handler):
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def run(count, slots, story):
        async with contextlib.AsyncExitStack() as stack:
            home = Home()
            url = await listen(stack, home.answer)
            replicas = tuple(ReplicaSettings(f"{url}/{n}", (f"front{n}", f"back{n}"), (), slots) for n in range(count))
            own = {"state_dir": tmp_path, "memory": tmp_path / "memory", "wake_timeout_s": 20}
            home.fleet = fleet = Fleet(Settings(replicas=replicas, host="", port=0, **own), home)
            await stack.enter_async_context(fleet.running())
            home.client = await stack.enter_async_context(
                aiohttp.ClientSession(await listen(stack, Front(fleet).handle))
            )
            await asyncio.sleep(1)
            await story(home)

    def play(count, slots=None):
        def decorate(story):
            with asyncio.Runner(loop_factory=SkippingLoop) as runner:
                runner.run(run(count, slots, story))

        return decorate

    return play


def test_a_request_wakes_the_only_replica_and_waits_for_it(play):
    @play(1)
    async def story(home):
        home.tell("back0", NodeState.ASLEEP)
        async with home.client.get("/v1/models") as response:
            assert [model["id"] for model in (await response.json())["data"]] == ["smol"]
        await asyncio.sleep(5)
        assert not home.woken
        asked = asyncio.create_task(home.ask(tokens=20))
        await asyncio.sleep(6)
        assert (set(home.woken), home.served) == ({"back0"}, [])
        await asyncio.sleep(2.5)
        assert home.held == [("front0", "back0")]
        assert await asked == (20, None)
        assert not home.held


def test_a_node_that_does_not_wake_is_given_up_and_tried_again_for_the_next_request(play):
    @play(1)
    async def story(home):
        home.tell("back0", NodeState.ASLEEP)
        home.wakes = False
        assert await home.ask(**{"X-Stallscope-Deadline": "0.1"}) == (0, "deadline")
        assert await home.ask() == (0, "unavailable")
        home.wakes = True
        await asyncio.sleep(1)
        assert await home.ask() == (3, None)


def test_a_sleep_before_the_first_token_only_delays_the_answer(play):
    @play(1)
    async def story(home):
        asked = asyncio.create_task(home.ask())
        await asyncio.sleep(0.05)
        home.tell("back0", NodeState.ASLEEP)
        assert await asked == (3, None)


@pytest.mark.parametrize("state", [NodeState.ASLEEP, NodeState.LOST])
def test_a_stream_whose_node_goes_away_ends_in_an_error(play, state):
    @play(2)
    async def story(home):
        asked = asyncio.create_task(home.ask(tokens=20))
        await asyncio.sleep(0.55)
        home.tell("back0", state)
        assert await asked == (5, "replica_failed")
        assert await home.ask() == (3, None)
        assert (home.served, home.woken) == ([0, 1], [])


def test_a_stopped_agent_does_not_stop_its_replica(play):
    @play(1)
    async def story(home):
        home.advice["back0"] = NodeAdvice("back0", NodeState.LOST)
        assert await home.ask(tokens=150) == (150, None)


@pytest.mark.parametrize(("state", "slowdown"), [(NodeState.SLOWED, 3.0), (NodeState.WARMING_UP, None)])
def test_slowed_and_warming_replicas_are_avoided(play, state, slowdown):
    @play(2)
    async def story(home):
        await asyncio.gather(*(home.ask() for _ in range(12)))
        for worse in (0, 1):
            home.advice = {}
            home.tell(f"back{worse}", state, slowdown)
            await home.ask()
            assert home.served[-1] != worse


def test_a_replica_that_was_slowed_a_moment_ago_is_a_second_choice(play):
    @play(2)
    async def story(home):
        await asyncio.gather(*(home.ask() for _ in range(12)))
        for worse in (0, 1):
            await asyncio.sleep(11)
            home.tell(f"back{worse}", NodeState.SLOWED, 3.0)
            await asyncio.sleep(1)
            home.tell(f"back{worse}", NodeState.READY)
            await asyncio.sleep(2)
            await home.ask()
            assert home.served[-1] != worse


def test_when_every_request_is_late_few_are_sent_twice(play):
    @play(2, slots=50)
    async def story(home):
        await asyncio.gather(*(home.ask(tokens=1) for _ in range(50)))
        home.prompt_s = 1.0
        assert await asyncio.gather(*(home.ask(tokens=1) for _ in range(20))) == [(1, None)] * 20
        assert len(home.served) == 50 + 20 + 5


def test_a_gateway_that_gets_no_cpu_does_not_blame_its_replica(play):
    @play(1)
    async def story(home):
        for _ in range(100):
            asyncio.get_running_loop().skip(0.9)
            await asyncio.sleep(0)
            assert home.fleet.replicas[0].state != "down"


def test_a_chat_stays_with_the_replica_that_has_it_cached(play):
    @play(2)
    async def story(home):
        chats = [[{"content": letter * 8000}] for letter in "ab"]
        await asyncio.gather(*(home.ask(chat=chat) for chat in chats))
        assert home.served == [0, 1]
        for chat in reversed(chats):
            await home.ask(chat=[*chat, {"content": "go on"}])
        assert home.served[2:] == [1, 0]

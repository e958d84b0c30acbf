"""One replica: what its nodes' advice, its health checks and its answers say about it."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Mapping
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stallscope.core.control.advice import Advisor, NodeAdvice, NodeState

from ..inference import Predictor
from ..inference.core import Device
from ..inference.power import PowerWatch
from .catalogue import Catalogue
from .clock import now
from .protocol import Question
from .settings import MAX_SLOTS, ReplicaSettings

_SLOTS_IF_UNTOLD = 256  # such an engine keeps its own queue
_CHECK_PERIOD_S, _IDLE_CHECK_PERIOD_S = 0.25, 2.0
_CONNECT_S, _CHECK_S, _LAG_S = 1.5, 5.0, 0.25
_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=_CHECK_S, sock_connect=_CONNECT_S, sock_read=2)
_RESTART_PATIENCE_S = 5.0
_WAKE_S, _WAKE_PERIOD_S = 0.5, 2.0  # the least that waking takes, and how often the packet is repeated
_SUSPECT_DOUBT_S, _SECOND_CHOICE_S = 5.0, 0.25
_SLOWED_REMEMBERED_S = 10.0
_DEAD_AFTER_S, _SUSPECT_DEAD_AFTER_S = 2.0, 10.0
_SLEEPY = (NodeState.ABOUT_TO_SLEEP, NodeState.ASLEEP)
_log = logging.getLogger(__name__)


class _Properties(msgspec.Struct):
    total_slots: int


class Replica:
    def __init__(self, settings: ReplicaSettings, number: int, advisor: Advisor, wake_timeout_s: float) -> None:
        self.url, self.number = settings.url, number
        self.catalogue = Catalogue(settings.url, settings.models)
        self.device = Device(settings.url, Predictor(settings.slots or _SLOTS_IF_UNTOLD))
        self.nodes = settings.nodes
        self._settings, self._advisor, self._wake_timeout_s = settings, advisor, wake_timeout_s
        self._watch = PowerWatch()
        self._away: list[str] = []  # the nodes that are asleep or lost
        self._chats: deque[frozenset[int]] = deque(maxlen=8)
        self._hold = contextlib.ExitStack()
        self._checking: asyncio.Task[None] | None = None
        self._waking: asyncio.Task[None] | None = None
        self._attempts = self._streams = 0
        self._heard_s = self._checked_s = self._woken_s = self._lost_since_s = self._slowed_s = -math.inf
        self._down_since_s = self._wanted_since_s = self._owes_since_s = math.inf
        self._hangs = self._coming = self._introduced = self._cannot_wake = False

    @property
    def state(self) -> str:
        if self._watch.state in _SLEEPY:
            return "draining" if self._watch.state is NodeState.ABOUT_TO_SLEEP else "asleep"
        if self._down_since_s < math.inf:
            return "down"
        # A node is also lost when only its agent has stopped, so an answer outweighs that.
        if self._hangs or (self._watch.state is NodeState.LOST and self._heard_s < self._lost_since_s):
            return "suspect"
        return self._watch.state.value if self._watch.state in (NodeState.SLOWED, NodeState.WARMING_UP) else "ready"

    @property
    def troubled(self) -> bool:
        return self.state in ("draining", "asleep", "down", "suspect")

    def has_failed(self, now_s: float, begun: bool) -> bool:
        """Whether to give up on a request. One whose tokens have not `begun` may just have a long prompt."""
        state, silent_s = self.state, now_s - self._heard_s
        if state == "suspect":
            return begun and now_s - self._owes_since_s > _SUSPECT_DEAD_AFTER_S
        return state in ("asleep", "down") and min(silent_s, now_s - self._down_since_s) > _DEAD_AFTER_S

    def take_advice(self, advice: Mapping[str, NodeAdvice], now_s: float) -> None:
        self.nodes = self._settings.nodes or _nodes_by_address(self.url, list(advice))
        nodes = [advice[name] for name in self.nodes if name in advice]
        was = self._watch.state
        self._watch.update(nodes, now_s)
        self._away = [node.node for node in nodes if node.state in (NodeState.ASLEEP, NodeState.LOST)]
        if self._watch.state is NodeState.LOST and was is not NodeState.LOST:
            self._lost_since_s = now_s
        if self._watch.state is NodeState.ASLEEP:
            self._down_since_s, self._coming = min(self._down_since_s, now_s), True
        self.device.predictor.set_power(self._watch.power, now_s)

    def refresh(self, now_s: float) -> None:
        """Tell the core how things stand."""
        device, state = self.device, self.state
        device.doubt_s = max(now_s - self._owes_since_s, 0.0)
        if state == "slowed":
            self._slowed_s = now_s
        elif state == "suspect":
            device.doubt_s += _SUSPECT_DOUBT_S
        # A low clock shows only under load, so a slowed node that is given no work looks well again.
        elif state == "warming_up" or now_s < self._slowed_s + _SLOWED_REMEMBERED_S:
            device.doubt_s += _SECOND_CHOICE_S
        if state not in ("draining", "asleep", "down"):
            device.opens_in_s = 0.0
        elif state != "down" or self._coming or (self._away and not self._cannot_wake):
            in_vain = now_s > self._wanted_since_s + self._wake_timeout_s
            device.opens_in_s = math.inf if in_vain else _CHECK_PERIOD_S if state == "down" else _WAKE_S
        else:
            device.opens_in_s = math.inf if now_s > self._down_since_s + _RESTART_PATIENCE_S else _CHECK_PERIOD_S / 10

    def tend(self, checks: aiohttp.ClientSession, wanted: bool, now_s: float) -> None:
        """Start the health check and the wake-up that are due. It is `wanted` if requests wait that it could take."""
        self._wanted_since_s = min(self._wanted_since_s, now_s) if wanted and self.device.opens_in_s else math.inf
        if wanted and self._away and not self._waking and now_s > self._woken_s + _WAKE_PERIOD_S:
            self._woken_s, self._waking = now_s, asyncio.create_task(self._wake(self._away))
        period_s = _CHECK_PERIOD_S if wanted or self.troubled or self._owes_since_s < now_s else _IDLE_CHECK_PERIOD_S
        due = now_s > self._checked_s + period_s and (self.troubled or now_s > self._heard_s + period_s)
        # Some adapters wake their node for any packet.
        if due and not self._checking and self._watch.state not in _SLEEPY:
            self._checking = asyncio.create_task(self._check(checks))

    def cached_tokens(self, question: Question) -> int:
        """Engines keep what they computed for a chat's earlier turns."""
        known = (tokens for digest, tokens in reversed(question.prefixes) for chat in self._chats if digest in chat)
        return next(known, 0)

    def remember(self, question: Question) -> None:
        self._chats.append(frozenset(digest for digest, _ in question.prefixes))

    def enter(self, question: Question, now_s: float) -> None:
        if not self._attempts:
            self._hold.enter_context(self._advisor.hold(self.nodes, "gateway"))
        self._attempts += 1
        self._streams += question.stream
        if question.stream:
            self._owes_since_s = min(self._owes_since_s, now_s)

    def leave(self, question: Question, answered: bool) -> None:
        """A silence goes on counting against it until it answers, or passes a check."""
        self._attempts -= 1
        self._streams -= question.stream
        if answered and not self._streams:
            self._owes_since_s = math.inf
        if not self._attempts:
            self._hold.close()

    def hear(self, now_s: float) -> None:
        self._heard_s, self._hangs = now_s, False
        self._owes_since_s = now_s if self._streams else math.inf

    def fail(self, now_s: float, *, loading: bool = False) -> None:
        """It takes no request until a check has passed, and the next is due at once."""
        self._down_since_s, self._coming = min(self._down_since_s, now_s), self._coming or loading
        self._checked_s = -math.inf
        self._forget()

    async def close(self) -> None:
        tasks = [task for task in (self._checking, self._waking, self.catalogue.asking) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _check(self, session: aiohttp.ClientSession) -> None:
        began_s = now()
        try:
            async with session.get(f"{self.url}/health", timeout=_CHECK_TIMEOUT, allow_redirects=False) as response:
                status = response.status
            # Not every engine has this page, and some want a key for it.
            if status >= 500 and status != 501:
                self._down_since_s, self._coming = min(self._down_since_s, now()), status == 503
                self._forget()
                return
            if not self._introduced:
                await self._introduce(session)
            if self._watch.state is not NodeState.ASLEEP:
                self._down_since_s = math.inf
                self._hangs = self._coming = self._cannot_wake = False
                self._owes_since_s = self._owes_since_s if self._streams else math.inf
        except aiohttp.SocketTimeoutError:
            self._hangs = True  # or it answers nothing while it works
        except (aiohttp.ClientError, OSError) as error:
            # A time-out that fires late shows that this process had no CPU, and says nothing of the replica.
            due_s = began_s + (_CONNECT_S if isinstance(error, aiohttp.ConnectionTimeoutError) else _CHECK_S)
            if not (isinstance(error, TimeoutError) and now() > due_s + _LAG_S):
                self._down_since_s = min(self._down_since_s, now())
                self._forget()
        finally:
            self._checked_s, self._checking = now(), None

    def _forget(self) -> None:
        """It may come back with other settings."""
        self._introduced = False
        self.catalogue.doubt()

    async def _introduce(self, session: aiohttp.ClientSession) -> None:
        if self.catalogue.in_doubt:
            await self.catalogue.ask(session, {})
        if self._settings.slots:
            self._introduced = True
            return
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with session.get(f"{self.url}/props", timeout=_CHECK_TIMEOUT, allow_redirects=False) as response:
                self._introduced = True
                slots = msgspec.json.decode(await response.read(), type=_Properties).total_slots
                self.device.predictor.slots = min(slots, MAX_SLOTS) if slots > 0 else _SLOTS_IF_UNTOLD

    async def _wake(self, nodes: list[str]) -> None:
        try:
            sent = await asyncio.gather(*(asyncio.to_thread(self._advisor.wake, node) for node in nodes))
            if not all(sent) and not self._cannot_wake:
                _log.warning(
                    "cannot wake %s; see `stallscope policy apply --hold wake_on_lan`", nodes[sent.index(False)]
                )
            self._cannot_wake = not all(sent)
        finally:
            self._waking = None


def _nodes_by_address(url: str, known: list[str]) -> tuple[str, ...]:
    host = urlsplit(url).hostname or ""
    if host in ("localhost", "::1") or host.startswith("127."):
        return tuple(known[:1])
    return tuple(name for name in known if name.lower() in (host, host.partition(".")[0]))

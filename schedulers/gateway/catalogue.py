"""Which replica has which model. llama-server answers whatever name it is given, so the gateway has to know."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from .clock import now
from .protocol import Failure, passed_on

_FRESH_S = 60.0
_TIMEOUT = aiohttp.ClientTimeout(total=3)


class Catalogue:
    """One replica's models: those that it was `given` in the settings, or else those that it lists."""

    def __init__(self, url: str, given: Sequence[str]) -> None:
        self.given, self.names = given, frozenset(given)
        self.unlisted = False  # its engine keeps no list
        self.in_doubt = not given  # it may have started with another model since it was asked
        self.asking: asyncio.Task[dict[str, Any]] | None = None
        self._url, self._asked_s = url, -math.inf

    def doubt(self) -> None:
        self.in_doubt = not self.given

    def renew(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        """In the background, if that is due. Some engines show their list only to a client's key."""
        due = self.in_doubt or (not self.given and now() > self._asked_s + _FRESH_S)
        if due and (not self.asking or self.asking.done()):
            self.asking = asyncio.create_task(self.ask(session, headers))

    async def ask(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> dict[str, Any]:
        """Each model's entry in /v1/models, by name. Nothing if there is no answer."""
        models: dict[str, Any] = {}
        options: dict[str, Any] = {"headers": passed_on(headers), "timeout": _TIMEOUT, "allow_redirects": False}
        try:
            async with session.get(f"{self._url}/v1/models", **options) as response:
                if response.status in (401, 403, 503):
                    return {}
                models = {model["id"]: model for model in (await response.json(content_type=None))["data"]}
            aliases = [alias for model in models.values() for alias in model.get("aliases") or ()]
            self.names = frozenset(map(str, self.given or (*models, *aliases)))
            self.unlisted = not self.names
        except (ValueError, LookupError, TypeError):
            self.unlisted = not self.names
        except (aiohttp.ClientError, OSError):
            pass  # the health checks will tell
        self.in_doubt, self._asked_s = False, now()
        return models and ({name: models.get(name) or entry(name) for name in self.given} or models)


def entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "stallscope"}


def having(model: str | None, catalogues: Sequence[Catalogue]) -> list[Catalogue]:
    """Those that may get a request for the model. Raises Failure if there is none."""
    if not model:
        return list(catalogues)
    if any(model in each.names for each in catalogues):
        return [each for each in catalogues if model in each.names or each.unlisted]
    others = [each for each in catalogues if not each.given]
    # Where all have the same, clients often send any name. Where they differ, a guess could be the wrong model.
    if len({each.names for each in others if each.names}) > 1:
        others = [each for each in others if not each.names]
    if not others:
        names = ", ".join(sorted({name for each in catalogues for name in each.names}))
        message = f"no replica serves that model; they have {names}. --replica URL,models=NAME gives one another name"
        raise Failure(404, "model_not_found", message)
    return others

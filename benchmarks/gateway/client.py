"""Sends planned requests to each of some proxies, and never retries. It runs as a script, with JSON lines each way."""

import asyncio
import contextlib
import json
import sys
import time

import aiohttp

PATIENCE_S = 30


async def send(session, url, number, due_s, prompt_tokens, tokens):
    await asyncio.sleep(due_s - time.time())
    prompt = f"{number:04}" * prompt_tokens
    body = {"model": "m", "stream": True, "max_tokens": tokens, "messages": [{"role": "user", "content": prompt}]}
    result = {"sent_s": time.time(), "wanted": tokens, "tokens_s": [], "status": None, "replica": None}
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            result |= {"status": response.status, "replica": response.headers.get("X-Stallscope-Replica")}
            async for line in response.content:
                if b"word" in line:
                    result["tokens_s"].append(time.time())
    times_s = result["tokens_s"]
    return result | {"tokens": len(times_s), "first_s": min(times_s, default=None), "ended_s": time.time()}


async def main():
    print("ready", flush=True)
    plan = json.loads(input())
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(PATIENCE_S)}
    async with aiohttp.ClientSession(**options) as session:
        replays = [
            asyncio.gather(*(send(session, url, number, *each) for number, each in enumerate(plan["requests"])))
            for url in plan["urls"]
        ]
        json.dump(await asyncio.gather(*replays), sys.stdout)


if __name__ == "__main__":
    asyncio.run(main())

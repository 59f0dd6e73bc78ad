"""Simulated servers, each in a process of its own, so that its CPU time is not the client's."""

import asyncio
import functools
import gc
import math
import multiprocessing
import random
import resource
from contextlib import contextmanager

from forkpoint.testing import ToyModel
from tests.support.http_server import HttpServer, Reply, event
from tests.support.simulated import Simulated, chunk, entry


def replay(request, order=range(500)):
    """A stream with 20 logprobs a token, in which every draft is the likeliest token and is accepted."""

    async def body():
        for position in range(request.body["max_tokens"]):
            yield _replayed_token(order[position % len(order)])
        yield event(chunk(finish="length")) + event(b"[DONE]")

    return Reply(body())


@functools.cache
def _replayed_token(position):
    # As on a real model, a third of the steps leave `entropy` one token. The rest leave it several,
    # and are verified in full. All have a tail to fit.
    head, fall = ([0.9, 0.04], 1.5) if position % 3 == 0 else ([0.5, 0.3], 2.3)
    weights = [*head, *(head[1] * rank**-fall for rank in range(2, 20))]
    top = {f" word{(position * 7 + rank) % 3000}": math.log(weight) for rank, weight in enumerate(weights)}
    token = next(iter(top))
    return event(chunk(token, [entry(token, top[token], top)]))


def writer(**timing):
    chat = Simulated(ToyModel(_zipf), **timing)

    async def completion(request):
        for _ in range(request.body["max_tokens"]):
            await asyncio.sleep(chat.token_seconds)
            yield event({"choices": [{"index": 0, "text": " w1"}]})
        yield event({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}) + event(b"[DONE]")

    return lambda request: Reply(completion(request)) if request.path == "/v1/completions" else chat(request)


def _zipf(text):
    return _ZIPF


_ZIPF = {f" w{rank}": rank**-2.0 for rank in range(1, 31)}


def _serve(make_handler, urls):
    async def forever():
        handler = make_handler()

        def answer(request):
            return Reply(server.open_streams) if request.path == "/v1/writing" else handler(request)

        async with HttpServer(answer, record=False) as server:
            urls.put(server.url)
            await asyncio.Event().wait()

    allow_many_sockets()
    gc.freeze()  # or its collections would add to the delay that it is meant to have
    asyncio.run(forever())


def replayer():
    return replay


def shuffled_replayer():
    """Its words recur, as in prose. The plain replay is a loop, whose drafts `dry` would reject."""
    return functools.partial(replay, order=random.Random(0).choices(range(500), k=10_000))


@contextmanager
def elsewhere(make_handler):
    context = multiprocessing.get_context("spawn")
    urls = context.Queue()
    process = context.Process(target=_serve, args=(make_handler, urls))
    process.start()
    try:
        yield urls.get(timeout=60)
    finally:
        process.terminate()
        process.join()


def allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))

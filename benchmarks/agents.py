"""What rules buy an agent: a ban inside calls and typed output, and a judge beside the stream.

python -m benchmarks.agents FILE [REPLIES [PAIRS]]

The file is a ban list. Both parts run on real llama.cpp. Validating and retrying is slow, so it runs beside
only the first PAIRS of the replies.
"""

import asyncio
import json
import statistics
import sys
import time

import forkpoint as fp
from benchmarks.common import hardware, report, verdict
from forkpoint.strategies import Ban, Check
from tests.support.real_servers import llama_server

TOPICS = ["a lighthouse", "autumn", "an old library", "a mountain village", "the sea at night"]
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 250, "maxLength": 400}},
    "required": ["story"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "save_story", "parameters": STORY}}
FORMS = {
    "calls": {"tools": [TOOL], "tool_choice": "required"},
    "typed output": {"response_format": {"type": "json_schema", "json_schema": {"schema": STORY}}},
}
SAMPLING = {"temperature": 0.8, "top_k": 20, "max_tokens": 220}
AT_ONCE = 6


def story_of(result):
    """None if the reply does not parse."""
    (sample,) = result.samples
    try:
        return json.loads(sample.tool_calls[0].arguments if sample.tool_calls else sample.text)["story"]
    except (ValueError, KeyError):
        return None


def outcome(results, ban):
    """Whether the last result leaks and parses, and the uncached tokens that were billed beyond its own."""
    story = story_of(results[-1])
    uncached = sum(result.usage.billed_tokens - result.usage.cached_tokens for result in results)
    requests = sum(result.usage.requests for result in results)
    return (
        bool(story and ban.objects_to(story)),
        story is not None,
        requests,
        uncached - results[-1].usage.kept_tokens,
    )


async def one_reply(llm, ban, form, seed, is_paired):
    prompt = f"Write a vivid story of one paragraph about {TOPICS[seed % len(TOPICS)]}."
    options = {**FORMS[form], **SAMPLING}
    await llm.generate(
        prompt, **{**options, "max_tokens": 1}
    )  # so that neither contender pays for the prompt
    steered = await llm.generate(prompt, strategy=ban, seed=seed, **options)
    if not is_paired:
        return {"ban": outcome([steered], ban)}
    tries = []
    while len(tries) < ban.tries and (not tries or ban.objects_to(story_of(tries[-1]) or "")):
        tries.append(await llm.generate(prompt, seed=seed + 1000 * len(tries), **options))
    return {
        "no ban": outcome(tries[:1], ban),
        "validate and retry": outcome(tries, ban),
        "ban": outcome([steered], ban),
    }


async def bans(llm, ban, count, pairs):
    room = asyncio.Semaphore(AT_ONCE)

    async def limited(form, seed):
        async with room:
            return await one_reply(llm, ban, form, seed, is_paired=seed < pairs // 2)

    replies = await asyncio.gather(*(limited(form, seed) for form in FORMS for seed in range(count // 2)))
    paired = [reply for reply in replies if len(reply) > 1]
    groups = {name: [reply[name] for reply in paired] for name in paired[0]}
    groups["ban, all replies"] = [reply["ban"] for reply in replies]
    rows = [["", "replies", "leak", "parse", "requests", "extra uncached tokens"]]
    extra = {}
    for name, outcomes in groups.items():
        leaks, parses, requests, extra[name] = zip(*outcomes, strict=True)
        means = [f"{statistics.fmean(values):.1f}" for values in (requests, extra[name])]
        rows.append([name, len(outcomes), sum(leaks), sum(parses), *means])
    report(f"Half are calls, and half typed output; {hardware()}", rows)

    saved = [theirs - ours for ours, theirs in zip(extra["ban"], extra["validate and retry"], strict=True)]
    margin = 1.96 * statistics.stdev(saved) / len(saved) ** 0.5
    ratio = sum(extra["ban"]) / sum(extra["validate and retry"])
    print(f"Saved for each reply: {statistics.fmean(saved):.0f} ± {margin:.0f} tokens.")
    print(f"Ratio: {ratio:.2f}, {verdict(ratio, most=0.33)}", flush=True)


async def slow_judge(llm):
    async def judge(piece):
        await asyncio.sleep(0.05)

    ratios = []
    for seed in range(10):
        seconds = []
        for strategy in ("sample", Check(judge=judge))[:: 1 if seed % 2 else -1]:
            started = time.perf_counter()
            prompt = "List twenty animals, one on each line."
            async for _ in llm.stream(prompt, prefill="1.", strategy=strategy, seed=seed, max_tokens=100):
                pass
            seconds.append(time.perf_counter() - started)
        plain, judged = seconds[:: 1 if seed % 2 else -1]
        ratios.append(plain / judged)
    mean = statistics.fmean(ratios)
    margin = 2.26 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"Speed with a judge of 50 ms a line: {mean:.2f} ± {margin:.2f}, {verdict(mean, least=0.9)}",
        flush=True,
    )


async def main(url, file, count=200, pairs=50):
    async with fp.connect(url) as llm:
        await llm.generate("Warm up.", max_tokens=8)
        await slow_judge(llm)
        await bans(llm, Ban(file=file), int(count), int(pairs))


if __name__ == "__main__":
    with llama_server() as server_url:
        asyncio.run(main(server_url, *sys.argv[1:]))

"""diverse, entropy and creative. With no config they run on a small local model."""

import asyncio

import forkpoint as fp


async def main() -> None:
    async with fp.connect() as llm:
        print("diverse: every sample opens with a different token")
        result = await llm.generate(
            "Write the first line of a novel.", strategy="diverse", n=4, max_tokens=20, seed=1
        )
        for sample in result.samples:
            print("  -", " ".join(sample.text.split()))

        for strategy, idea, prompt in [
            ("entropy", "greedy when sure, hotter when in doubt", "Why is the sky blue? Answer briefly."),
            ("creative", "never the obvious word, and back when lost", "Describe a storm at sea."),
        ]:
            print(f"\n{strategy}: {idea}")
            stream = llm.stream(prompt, strategy=strategy, max_tokens=48, seed=1)
            async for chunk in stream:
                print(chunk.text, end="", flush=True)
            print(f"\n  [{stream.result.usage.rewinds} rewinds; {stream.result.fidelity}]")


asyncio.run(main())

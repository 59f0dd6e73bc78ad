"""The openai package, answered in this process."""

import asyncio

import forkpoint as fp


async def main() -> None:
    async with fp.connect(strategy="entropy") as llm:
        client = llm.openai()  # in place of AsyncOpenAI()
        messages = [{"role": "user", "content": "Describe rain."}]
        stream = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=32, stream=True
        )
        async for chunk in stream:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        print("\n", chunk.forkpoint["usage"])


asyncio.run(main())

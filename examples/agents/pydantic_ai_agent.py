"""pydantic-ai, with prose and with typed output. Needs: pip install "pydantic-ai-slim[openai]"."""

import asyncio
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import forkpoint as fp


class Verdict(BaseModel):
    mood: Literal["happy", "sad"]


async def main() -> None:
    async with fp.connect(strategy="entropy") as llm:
        model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=llm.openai()))
        agent = Agent(model, model_settings={"max_tokens": 48})
        print((await agent.run("Describe rain.")).output)
        print((await agent.run("What is the mood of: I won!", output_type=Verdict)).output)


asyncio.run(main())

"""pydantic-ai, with a tool and with typed output. Needs: pip install "pydantic-ai-slim[openai]".

Run it in examples/. It takes its backend and strategy from the default profile of forkpoint.toml there.
"""

import asyncio
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, ModelSettings, RunContext
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import forkpoint as fp


class Verdict(BaseModel):
    mood: Literal["happy", "sad"]


def get_weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    print(f"[get_weather({city!r})]")
    return f"It is snowing in {city}."


def call_first(context: RunContext[None]) -> ModelSettings:
    """A small model calls no tool unless it must, and then may not know when to stop."""
    tool_choice: Literal["required", "none"] = "required" if context.run_step == 1 else "none"
    return ModelSettings(tool_choice=tool_choice, parallel_tool_calls=False, max_tokens=48)


async def main() -> None:
    async with fp.connect() as llm:
        model = OpenAIResponsesModel("any", provider=OpenAIProvider(openai_client=llm.openai()))
        forecaster = Agent(model, tools=[get_weather], model_settings=call_first)
        print((await forecaster.run("What is the weather in Oslo?")).output)
        # A small model that may make several calls can go on making them until max_tokens.
        judge = Agent(model, output_type=Verdict, model_settings=ModelSettings(parallel_tool_calls=False))
        print((await judge.run("What is the mood of: I won!")).output)


asyncio.run(main())

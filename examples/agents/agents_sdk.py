"""The OpenAI Agents SDK, with a tool. Needs: pip install openai-agents."""

import asyncio
from typing import Literal

from agents import (
    Agent,
    ModelSettings,
    Runner,
    function_tool,
    set_default_openai_client,
    set_tracing_disabled,
)

import forkpoint as fp

set_tracing_disabled(True)  # or it uploads the run to OpenAI


@function_tool
def get_weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    return f"It is snowing in {city}."


async def main() -> None:
    async with fp.connect(strategy="entropy") as llm:
        set_default_openai_client(llm.openai())
        agent = Agent(
            "forecaster",
            tools=[get_weather],
            # A small model calls no tool unless it must. The SDK lifts this after the first call.
            model_settings=ModelSettings(tool_choice="get_weather", max_tokens=48),
        )
        print((await Runner.run(agent, "What is the weather in Oslo?")).final_output)


asyncio.run(main())

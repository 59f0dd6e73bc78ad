from contextlib import AsyncExitStack

import openai
import pytest

from tests.support.agents import served


@pytest.fixture(params=["in process", "socket"])
async def face(request):
    """Puts an official client in front of a Forkpoint client."""
    async with AsyncExitStack() as stack:

        async def open_face(llm):
            if request.param == "in process":
                return llm.openai()
            url = await stack.enter_async_context(served(llm))
            return await stack.enter_async_context(
                openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0)
            )

        yield open_face

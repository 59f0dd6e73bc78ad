"""LangChain, which wants both a blocking and an async HTTP client. Needs: pip install langchain-openai."""

from langchain_openai import ChatOpenAI

import forkpoint as fp

with fp.connect_blocking(strategy="entropy") as llm:
    model = ChatOpenAI(
        model="any",
        base_url="http://forkpoint.invalid/v1",
        api_key="unused",
        http_client=llm.http_client(),
        http_async_client=llm.async_http_client(),
        max_tokens=32,
    )
    for chunk in model.stream("Describe rain."):
        print(chunk.content, end="", flush=True)

"""`forkpoint serve --workers`."""

import asyncio
import os
import re
import stat
import sys

import httpx
import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.simulated import Simulated


async def test_workers_share_responses_and_metrics_in_a_folder_that_goes(serve, tmp_path):
    upstream, _ = await serve(Simulated(ToyModel.script("Hi")))
    command = [sys.executable, "-m", "forkpoint", "serve", "--port", "0", "--workers", "2"]
    process = await asyncio.create_subprocess_exec(
        *command,
        "--backend",
        upstream.url,
        stderr=asyncio.subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    try:
        root = re.search(r"(http://\S+)/v1", (await process.stderr.readline()).decode())[1]
        async with (
            asyncio.timeout(120),
            httpx.AsyncClient(base_url=root, headers={"connection": "close"}, timeout=60) as client,
        ):
            last, count = None, 0
            # Each worker makes a file for its counters at its first request.
            while count < 2 or len(list(tmp_path.glob("*/counter_*"))) < 2:
                bodies = [{"input": "x", "previous_response_id": last}] * 4
                replies = await asyncio.gather(*(client.post("/v1/responses", json=body) for body in bodies))
                assert [reply.status_code for reply in replies] == [200] * 4
                last, count = replies[0].json()["id"], count + 4
                await process.stderr.read(1 << 16)
            line = f'forkpoint_requests_total{{route="/responses",status="200"}} {count}.0'
            while line not in (await client.get("/metrics")).text:
                await asyncio.sleep(0.05)
        (folder,) = tmp_path.glob("forkpoint-*")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    finally:
        process.terminate()
        await process.communicate()
    assert (process.returncode, folder.exists()) == (0, False)


def test_each_worker_gets_its_share_of_every_profiles_limits(tmp_path):
    config = tmp_path / "forkpoint.toml"
    config.write_text(
        'default = "main"\n[profiles.main]\nbackend = "http://127.0.0.1:1/v1"\nrequests_per_minute = 60\n'
        '[profiles.other]\nbackend = "http://127.0.0.1:2/v1"\ntokens_per_minute = 100\nmax_concurrency = 9\n'
        '[profiles.own]\nbackend = "local:"'
    )
    llm = fp.connect(config=config)
    llm._share_backends(4)
    other = llm.profile("other").backend.settings
    assert (llm.backend.settings.requests_per_minute, other.tokens_per_minute, other.max_concurrency) == (
        15,
        25,
        2,
    )
    assert llm.profile("main").backend is llm.backend
    with pytest.raises(fp.ConfigError, match="one worker"):
        llm.profile("own")

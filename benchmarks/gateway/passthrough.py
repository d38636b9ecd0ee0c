"""The baseline: FastAPI and uvicorn, making the guard's upstream calls and judging nothing.

    python -m benchmarks.gateway.passthrough PORT UPSTREAM PROBES sdk|adapter

`sdk` makes the calls as the SDK's manual does. `adapter` makes them through the guard's own
adapter, which is quicker, so that only measuring, deciding and recording are left to differ.
"""

import asyncio
import sys

import fastapi
import openai

from benchmarks.gateway.upstream import run
from guardrail import Request
from guardrail.adapters.openai import OpenAIModel
from guardrail.server.listener import tune_process


def passthrough(upstream: str, probes: int, way: str) -> fastapi.FastAPI:
    client = openai.AsyncOpenAI(base_url=upstream, api_key="none", timeout=None, max_retries=0)
    model = OpenAIModel("mock", base_url=upstream)

    async def by_sdk(messages, **params):
        reply = await client.chat.completions.create(model="mock", messages=messages, **params)
        return reply.to_dict()

    async def by_adapter(messages, **params):
        return (await model.generate(Request(messages, params))).native

    call = {"sdk": by_sdk, "adapter": by_adapter}[way]

    async def complete(request: fastapi.Request):
        messages = (await request.json())["messages"]
        others = (call(messages, temperature=0.7, seed=seed) for seed in range(probes))
        draft, *_ = await asyncio.gather(call(messages), *others)
        return fastapi.responses.JSONResponse(draft)

    app = fastapi.FastAPI()
    app.add_route("/v1/chat/completions", complete, ["POST"])
    return app


if __name__ == "__main__":
    port, upstream, probes, way = sys.argv[1:]
    tune_process()
    run(passthrough(upstream, int(probes), way), int(port))

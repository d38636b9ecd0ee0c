"""`guardrail serve`."""

from functools import partial
from typing import Annotated

import typer

from guardrail.cli.common import BaseUrlOption, ModelOption, load_policy


def serve(
    policy: Annotated[
        list[str],
        typer.Option("--policy", "-p", help="A policy file, or a preset's name. Repeatable."),
    ],
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs GUARDRAIL_API_KEYS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_body_bytes: Annotated[
        int,
        typer.Option(
            min=1,
            help="A larger request gets 413. Lower it if you take no large images: a request "
            "takes several times its size in memory, and parsing it delays the others.",
        ),
    ] = 32_000_000,
    max_in_flight: Annotated[int, typer.Option(min=1, help="Further requests get 429.")] = 256,
    root_path: Annotated[
        str, typer.Option(help="The prefix that a proxy in front strips, such as /llm.")
    ] = "",
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Run the OpenAI-compatible gateway and the console.

    Each policy file is reloaded when it, its calibration or a policy that its rules name changes.
    Requests in flight finish under the policy that they began with. One that is killed after some
    text was sent is logged as unfinished. With a key, /healthz lists the policies and their
    errors. An address that is locked out for wrong keys can still use a key that it used before.
    """
    from guardrail.server.admission import Keys
    from guardrail.server.app import Gateway
    from guardrail.server.listener import listen
    from guardrail.server.policies import Policies

    keys = Keys.from_environment()
    keys.check_host(host)
    policies = Policies(policy, partial(load_policy, model=model, base_url=base_url))
    listen(Gateway(policies, keys, max_body_bytes, max_in_flight), host, port, root_path)

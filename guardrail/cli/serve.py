"""`guardrail serve`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from guardrail.cli.common import BaseUrlOption, ModelOption, load_policy

if TYPE_CHECKING:
    from guardrail.policy import Policy


def serve(
    policy: Annotated[
        list[str],
        Option("--policy", "-p", help="A policy file, or a preset's name. Repeatable."),
    ],
    mode: Annotated[
        Literal["enforce", "shadow", "monitor"] | None,
        Option(help="In place of the policy's. monitor changes no answer, and checks later."),
    ] = None,
    spot_check: Annotated[
        float | None,
        Option(min=0, max=1, help="The share of answers drawn for a person to label."),
    ] = None,
    trust_clients: Annotated[
        bool,
        Option(
            "--trust-clients",
            help="Let clients use the upstream's key and network: an image's address, file_id, "
            "hosted tools, and responses that are stored there.",
        ),
    ] = False,
    host: Annotated[
        str, Option(help="Any address but loopback needs GUARDRAIL_API_KEYS.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_body_bytes: Annotated[
        int,
        Option(
            min=1,
            help="A larger request gets 413. Lower it if you take no large images: a request "
            "takes several times its size in memory, and parsing it delays the others.",
        ),
    ] = 32_000_000,
    max_in_flight: Annotated[int, Option(min=1, help="Further requests get 429.")] = 256,
    root_path: Annotated[
        str, Option(help="The prefix that a proxy in front strips, such as /llm.")
    ] = "",
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Run the gateway for OpenAI's and Anthropic's clients, and the console.

    Each policy file is reloaded when it, its calibration or a policy that its rules name changes.
    Requests in flight finish under the policy that they began with. One that is killed after some
    text was sent is logged as unfinished. With a key, /healthz lists the policies and their
    errors. An address that is locked out for wrong keys can still use a key that it used before.
    """
    from guardrail.server.admission import Keys
    from guardrail.server.app import Gateway
    from guardrail.server.listener import listen
    from guardrail.server.policies import Policies

    def load(source: str) -> Policy:
        loaded = load_policy(source, model, base_url)
        changes: dict[str, Any] = {"mode": mode} if mode else {}
        if spot_check is not None:
            changes["review"] = dict(loaded.review) | {"spot_check": spot_check}
        return loaded.replace(**changes) if changes else loaded

    keys = Keys.from_environment()
    keys.check_host(host)
    gateway = Gateway(Policies(policy, load), keys, max_body_bytes, max_in_flight, trust_clients)
    listen(gateway, host, port, root_path)

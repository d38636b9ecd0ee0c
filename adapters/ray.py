"""The gateway as a Ray Serve application. Each replica loads its own copy of the model."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationError

from guardrail.base.errors import InputError, needs_extra
from guardrail.base.options import Number, Options, Whole
from guardrail.policy import Policy
from guardrail.policy.yaml import first_problem

with needs_extra("ray", "the Ray Serve deployment"):
    from ray import serve

    from guardrail.server import create_app

__all__ = ["application"]

# Requests that wait inside a replica spend their deadline there. So it takes few, and the rest wait
# at Ray's proxy for whichever replica is free.
_AT_ONCE = 4
_WAITING = 256


class _Arguments(Options):
    policy: str | list[str]
    replicas: Whole = Field(1, ge=1)
    cpus: Number = Field(1, ge=0)
    gpus: Number = Field(0, ge=0)
    trust_clients: bool = False


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the gateway as a Ray Serve application.

    Without keys, replicas answer only on loopback. Each takes 4 requests at once, 256 more wait at
    the proxy, and further ones get status 503. To change that or to autoscale, override the
    deployment `gateway` in a Serve config file. It has run on one machine with two replicas; a
    cluster of several machines, and GPUs, are untested.

    Args:
        arguments: `policy` (in a Serve config file it may be a list), `replicas` (default 1),
            each replica's `cpus` (default 1) and `gpus` (default 0), and `trust_clients`.

    Returns:
        The application, for `serve run` or a Serve config file.

    Raises:
        InputError: If an argument is missing, unknown or invalid.
        PolicyError: If a policy does not load.
    """
    try:
        given = _Arguments.model_validate(arguments)
    except ValidationError as error:
        raise InputError(f"the application's arguments: {first_problem(error)}") from None
    sources = [given.policy] if isinstance(given.policy, str) else given.policy
    # Load the policies here, so that a bad one fails at once instead of restarting replicas.
    deadline = max((Policy.load(source).deadline_seconds for source in sources), default=0)
    deployment = serve.deployment(
        serve.ingress(lambda: create_app(*sources, trust_clients=given.trust_clients))(),
        name="gateway",
        num_replicas=given.replicas,
        ray_actor_options={"num_cpus": given.cpus, "num_gpus": given.gpus},
        max_ongoing_requests=_AT_ONCE,
        max_queued_requests=_WAITING,
        graceful_shutdown_timeout_s=2 * deadline + 5,  # an escalation has a deadline of its own
    )
    built: serve.Application = deployment.bind()
    return built

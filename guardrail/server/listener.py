"""Run the gateway under uvicorn, as `guardrail serve` does."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from guardrail.base.errors import GuardrailError, InputError
from guardrail.server.app import Gateway
from guardrail.server.errors import log
from guardrail.server.monitoring import request_log

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so they close first


def listen(gateway: Gateway, host: str, port: int, root_path: str = "") -> None:
    """Serve until SIGINT or SIGTERM, and then until the requests in flight are answered."""
    config = uvicorn.Config(
        gateway.app(),
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    with _bind(host, port) as bound, asyncio.Runner(loop_factory=config.get_loop_factory()) as loop:
        loop.run(gateway.policies.prepare())  # before uvicorn, which would show a traceback
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):
            # Absorb the signal that uvicorn raises again after shutting down, to exit cleanly.
            signal.signal(number, server.handle_exit)
        bound.listen(config.backlog)
        tune_process()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        log.setLevel(logging.INFO)
        request_log.addHandler(logging.StreamHandler(sys.stdout))
        request_log.propagate = False
        _log_addresses(gateway, bound)
        loop.run(server.serve([bound]))


def tune_process() -> None:
    """Settings for a process that does nothing but serve."""
    # Collect garbage less often: by default, scanning requests in flight takes a sixth of the CPU.
    gc.set_threshold(20_000)
    # After each system call, the loop waits this long for a thread that reads a large body.
    sys.setswitchinterval(0.0005)
    # Raise the limit on open files, often only 1,024, as each probe holds a socket.
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        kind = InputError if isinstance(error, socket.gaierror) else GuardrailError
        raise kind(
            f"cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return bound


def _log_addresses(gateway: Gateway, bound: socket.socket) -> None:
    host, port = bound.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("serving %s at %s/v1", ", ".join(gateway.policies.guards()), address)
    if gateway.keys.allow_console:
        log.info("the console is at %s/console/", address)
    else:
        log.info("the console is off until GUARDRAIL_ADMIN_KEY is set")

"""Under gevent, keep the private event loop out of the application's sight.

There a thread is a greenlet, and asyncio remembers the running loop for each real thread. A real
thread would not do instead: the application's sockets work only in the one that made them.
"""

import asyncio
import sys
from typing import Any


def isolate_this_greenlet() -> None:
    """Give the caller a running loop of its own, by swapping it in and out at each switch."""
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or (own := greenlet.getcurrent()).parent is None:
        return  # a real thread
    earlier = greenlet.gettrace()
    parked: tuple[asyncio.AbstractEventLoop | None, Any] = None, (None, None)

    def swap() -> None:
        nonlocal parked
        loop, hooks = parked
        parked = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)

    def trace(event: str, origin_and_target: tuple[object, object]) -> None:
        if origin_and_target.count(own) == 1:
            swap()
        if earlier:
            earlier(event, origin_and_target)

    swap()
    greenlet.settrace(trace)

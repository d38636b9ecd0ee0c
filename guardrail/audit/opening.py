"""Open a log, and commit to it: the part of ``AuditLog`` that a guard uses."""

from __future__ import annotations

import os
from typing import Any, Self

from guardrail.audit import (
    decode,
    privacy,
)
from guardrail.audit.chain import Chain, SigningKeys
from guardrail.audit.database import Database
from guardrail.audit.start import Start
from guardrail.audit.writer import Writer, is_large
from guardrail.base.errors import PolicyError
from guardrail.judging.record import Record
from guardrail.policy.policy import Policy, PolicyLike
from guardrail.policy.settings import AuditSettings
from guardrail.values.request import Request

_URL_VARIABLE = "GUARDRAIL_AUDIT_URL"


class OpenLog:
    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        timeout: float = 30,
        create: bool = True,
    ) -> None:
        if not isinstance(url, str | None):
            raise PolicyError('an audit log is given by its URL, such as "sqlite:///guardrail.db"')
        url = url or os.environ.get(_URL_VARIABLE) or AuditSettings().url
        self._is_environments = url == os.environ.get(_URL_VARIABLE)
        self._options = {"key": key, "timeout": timeout, "create": create}
        self._database = Database(url, timeout=timeout, create=create)
        self._chain = Chain(self._database, SigningKeys.of(key))
        self._writer, self._writer_of_large = Writer(self._chain), Writer(self._chain)
        self._reader = decode.Reader()

    @classmethod
    def for_policy(
        cls, policy: PolicyLike, audit: Self | str | None = None, *, create: bool = True
    ) -> Self:
        """The log that a guard would use: ``audit``, else the environment's, else the policy's."""
        settings = Policy.load(policy).audit
        privacy.load_redactor(settings.redactor)
        if isinstance(audit, OpenLog):
            return audit
        return cls(audit or os.environ.get(_URL_VARIABLE) or settings.url, create=create)

    def __repr__(self) -> str:
        return f"AuditLog({self._database.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no secret from the environment: that is read again where it is loaded."""
        database = self._database
        is_secret = self._is_environments and not database.is_sqlite
        return _reopen, (type(self), None if is_secret else database.address, self._options)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def commit(self, record: Record) -> None:
        """Return once the decision is on disk, or raise ``AuditError``."""
        await self._writer_for(record.request).commit(record)

    async def begin(self, start: Start) -> None:
        """Commit a request's row before its decision. It is unfinished until `commit`."""
        await self._writer_for(start.request).commit(start.unfinished())

    def _writer_for(self, request: Request) -> Writer:
        return self._writer_of_large if is_large(request) else self._writer

    async def ready(self, *, fresh: bool = False) -> None:
        """Raise ``AuditError`` if the log cannot be written: it is full, locked or read-only.

        This costs nothing while decisions are being written, and else one trial write. ``fresh``
        is for a health check: it trusts only the last second's writes, and waits only 2 seconds.
        """
        timeout = self._database.timeout
        await (self._writer.ready(1, min(2, timeout)) if fresh else self._writer.ready(10, timeout))

    def ping(self) -> None:
        """Raise ``AuditError`` unless the log can be reached, with the right schema and key."""
        self._chain.check()

    def close(self) -> None:
        """Close idle connections. Further use opens new ones."""
        self._database.close()


def _reopen(kind: type[OpenLog], url: str | None, options: dict[str, Any]) -> OpenLog:
    if not (url or os.environ.get(_URL_VARIABLE)):
        raise PolicyError(f"this copy's audit log was named by {_URL_VARIABLE}. Set it here too.")
    return kind(url, **options)

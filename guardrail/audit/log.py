"""The audit log."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from guardrail.audit import privacy
from guardrail.audit.chain import Chain, Keys
from guardrail.audit.database import Database
from guardrail.audit.writer import Writer

if TYPE_CHECKING:
    from guardrail.policy import Policy
    from guardrail.record import Record


class AuditLog:
    def __init__(
        self, url: str, *, key: str | None = None, timeout: float = 30, create: bool = True
    ) -> None:
        self._database = Database(url, timeout=timeout, create=create)
        self._chain = Chain(self._database, Keys.of(key))
        self._writer = Writer(self._chain)

    @classmethod
    def for_policy(cls, policy: Policy, audit: AuditLog | str | None = None) -> AuditLog:
        privacy.load_redactor(policy.audit.redactor)
        if isinstance(audit, AuditLog):
            return audit
        return cls(audit or os.environ.get("GUARDRAIL_AUDIT_URL") or policy.audit.url)

    async def commit(self, record: Record) -> None:
        await self._writer.commit(record)

"""The policies in force, by the names that clients ask for, and their reloading when edited."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from cachetools import LRUCache

from guardrail.audit import AuditLog
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import GuardrailError, PolicyError, unknown
from guardrail.guard import Guard
from guardrail.policy.policy import Policy, find
from guardrail.server.errors import Rejected, log
from guardrail.values.model import Model, ModelSpec, Relaying, ServedModelSpec

Servable: TypeAlias = str | Path | Guard

_Stamps: TypeAlias = dict[Path, tuple[int, ...] | None]
_POLL_SECONDS = 0.5
_MOST_MODELS = 256


@dataclass
class Served:
    """One policy's guard, and the state of the files that it was made from."""

    guard: Guard
    path: Path | None = None
    loaded: _Stamps = field(default_factory=dict)
    """The files as they were at the last attempt to load them."""
    seen: _Stamps = field(default_factory=dict)
    """The files as they were at the last poll."""
    error: str | None = None
    """Why the latest edit is not in force."""


class Policies:
    """The served guards. A reload drops no request, as each keeps the guard it began with."""

    def __init__(self, sources: Sequence[Servable], load: Callable[[str], Policy] = Policy.load):
        if not sources:
            raise PolicyError("the gateway needs at least one policy")
        self._load = load
        # Weights and connections outlive an edit, and are shared by the policies that name them.
        self._models: WeakValueDictionary[str, Model] = WeakValueDictionary()
        self._logs: WeakValueDictionary[str, AuditLog] = WeakValueDictionary()
        self._passed_on: LRUCache[tuple[Guard, str], Guard] = LRUCache(_MOST_MODELS)
        self._blocks: WeakKeyDictionary[Guard, ServedModelSpec] = WeakKeyDictionary()
        self._replaced: WeakSet[Guard] = WeakSet()
        self.served: list[Served] = []
        for source in sources:
            if isinstance(source, Guard):
                served = Served(source)
                if source.policy.model and source.has_policys_model:
                    self._blocks[source] = source.policy.model
            else:
                path, stamps = find(source).absolute(), _Stamps()
                served = Served(self._build(path, stamps), path, stamps)
            self._check_name(served, served.guard)
            self.served.append(served)

    def guards(self) -> dict[str, Guard]:
        return {served.guard.policy.name: served.guard for served in self.served}

    def refused_edits(self) -> dict[str, str]:
        """Why the latest edit of a policy is not in force, by its name."""
        return {served.guard.policy.name: served.error for served in self.served if served.error}

    def logs(self) -> set[AuditLog]:
        return {served.guard.audit for served in self.served}

    def choose(self, name: str | None) -> Guard:
        """Find the guard for a request's `model`. It never asks another model than the one named.

        The name is a policy's, or its model's, or else one that a policy passes on.
        """
        guards = self.guards()
        if not name and len(guards) == 1:
            [name] = guards
        if name in guards:
            if guards[name].model is None and guards[name] in self._blocks:
                message = f'the policy "{name}" has no model of its own, so name one as `model`'
                raise Rejected(404, "model_not_found", message, param="model")
            return guards[name]
        for guard in guards.values():
            if guard.model and guard.model.name == name:
                return guard
        for guard in guards.values():
            # A calibration holds only for the model that it was made with.
            block = None if guard.calibration else self._blocks.get(guard)
            if name and block and block.passes_on and block.allows(name):
                return self._passing_on(guard, name)
        known = [*guards, *(guard.model.name for guard in guards.values() if guard.model)]
        message = (
            f"{unknown('model', (name or '')[:200], dict.fromkeys(known))} To have it passed on, "
            'list it under `allow` in the model block of a policy without a calibration, or "*".'
        )
        raise Rejected(404, "model_not_found", message, param="model")

    def embedder(self, name: str) -> Relaying:
        """Find the upstream for embeddings: a monitor's, or one that takes its clients' models."""
        for guard in self.guards().values():
            block, is_monitor = self._blocks.get(guard), guard.policy.mode == "monitor"
            if block and (block.passes_on or is_monitor) and block.allows(name):
                model = block.provider == "openai" and self._passing_on(guard, "embeddings").model
                if isinstance(model, Relaying):
                    return model
        message = "to pass embeddings on, list their model under `allow` of a `provider: openai`"
        raise Rejected(404, "not_found", message)

    async def prepare(self) -> None:
        for served in self.served:
            await self._prepare(served.guard)

    @property
    def pending(self) -> int:
        """The checks that monitors have yet to make."""
        return sum(guard.pending for guard in self._all_guards())

    async def finish_checks(self) -> None:
        if pending := self.pending:
            log.info("finishing %d pending checks", pending)
        for guard in self._all_guards():
            await guard.aflush()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Reload each edited policy once its files are unchanged between two polls."""
        for served in self.served:
            now = _stamps(served.loaded)
            is_edited, is_settled = now != served.loaded, now == served.seen
            served.seen = now
            if served.path and is_edited and is_settled:
                await self._reload(served, served.path)

    async def _reload(self, served: Served, path: Path) -> None:
        stamps = _Stamps()
        try:
            guard = await in_thread(self._build, path, stamps)
            self._check_name(served, guard)
            await self._prepare(guard)
            if guard.audit not in self.logs():
                await in_thread(guard.audit.ping)
        except Exception as error:  # a plug-in can raise anything, and the watch must go on
            served.error = str(error) if isinstance(error, GuardrailError) else repr(error)
            log.error("the edit is not in force, and the old policy is: %s", served.error)
        else:
            guard.continue_from(served.guard)
            self._replaced.add(served.guard)
            served.guard, served.error = guard, None
            log.info("reloaded %s", path)
        served.loaded = stamps

    def _build(self, path: Path, stamps: _Stamps) -> Guard:
        """Build a guard. Files are stamped before reading, so a concurrent edit is not missed."""
        stamps |= _stamps([path])
        policy = self._load(str(path))
        named = (policy.calibration, *(rule.policy for rule in policy.rules))
        stamps |= _stamps(policy.beside(name) for name in named if name)
        if policy.model is None:
            raise PolicyError(f"{path}: the gateway needs a model block, to know whom to ask")
        paraphraser = policy.paraphraser and self._model(policy.paraphraser)
        model = self._model(policy.model) if policy.model.name else None
        guard = Guard(policy, model=model, paraphraser=paraphraser, audit=self._log(policy))
        self._blocks[guard] = policy.model
        return guard

    def _passing_on(self, guard: Guard, name: str) -> Guard:
        """The guard around another model of its provider. It shares the budget and the backlog."""
        if (guard, name) not in self._passed_on:
            self._passed_on[guard, name] = guard.using(self._model(self._blocks[guard].named(name)))
        return self._passed_on[guard, name]

    async def _prepare(self, guard: Guard) -> None:
        """Prepare a guard. If its block names no model, any name shows whether the key is set."""
        block = None if guard.model else self._blocks.get(guard)
        await (self._passing_on(guard, block.provider) if block else guard).prepare()

    def _all_guards(self) -> list[Guard]:
        return [*self.guards().values(), *self._replaced]

    def _log(self, policy: Policy) -> AuditLog:
        url = os.environ.get("GUARDRAIL_AUDIT_URL") or policy.audit.url
        return self._logs.get(url) or self._logs.setdefault(url, AuditLog.for_policy(policy))

    def _model(self, spec: ModelSpec) -> Model:
        key = spec.model_dump_json(exclude={"allow"})
        return self._models.get(key) or self._models.setdefault(key, spec.build())

    def _check_name(self, served: Served, guard: Guard) -> None:
        name = guard.policy.name
        if any(other is not served and other.guard.policy.name == name for other in self.served):
            raise PolicyError(
                f'two policies are named "{name}". Clients choose one by its name, so change one.'
            )


def _stamps(paths: Iterable[Path]) -> _Stamps:
    """Stat each file. Unlike file events, this sees swapped symlinks and network file systems."""
    stamps: _Stamps = dict.fromkeys(paths)
    for path in stamps:
        try:
            status = path.stat()
        except OSError:
            continue
        stamps[path] = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    return stamps

"""Find providers, detectors, checkers and other plug-ins by entry point or import path."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal, TypeAlias

from pydantic import ValidationError

from guardrail.base.errors import PolicyError, unknown

Group: TypeAlias = Literal[
    "providers", "wrappers", "detectors", "perturbers", "similarities", "checkers"
]

_CHECKER = "a checker is a class or an object with `against_sources` or `against_probes`"
_installed = cache(entry_points)


@cache
def names(group: Group) -> tuple[str, ...]:
    """The names that installed packages offer under the entry point `guardrail.<group>`."""
    return tuple(sorted(_installed().select(group=f"guardrail.{group}").names))


def find(group: Group, name: str, *, also: Iterable[str] = ()) -> Any:
    """Load a registered name, or an import path such as `my_app.checks:Citations`."""
    if ":" in name:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise PolicyError(f'cannot import "{name}": {error}') from None
    if name not in names(group):
        kind = "similarity" if group == "similarities" else group.removesuffix("s")
        hint = '. Name one of your own as "module:name"' if "." in name else ""
        raise PolicyError(unknown(kind, name, [*also, *names(group)]) + hint)
    return _installed().select(group=f"guardrail.{group}")[name].load()


async def prepare(*things: object) -> None:
    """Await `prepare()` on each object that has one, for slow set-up such as loading weights."""
    for thing in things:
        if hasattr(thing, "prepare"):
            await thing.prepare()


@dataclass(frozen=True)
class Plugin:
    """A perturber, similarity or checker as a policy names it, with the object behind the name."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    target: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, group: Group, value: object, *, built_in: Iterable[str] = ()) -> Plugin:
        """Read a name, a class or an object, alone or as the `name` in a map of options."""
        if isinstance(value, Plugin):
            return value
        options: dict[str, Any] = {}
        if isinstance(value, Mapping) and "name" in value:
            options = {str(key): option for key, option in value.items()}
            value = options.pop("name")
        if isinstance(value, str):
            name = value if ":" in value else value.strip().lower()
            target = None if name in built_in else find(group, name, also=built_in)
        elif callable(value) or (group == "checkers" and _is_checker(value)):
            name, target = _import_path(value), value
        else:
            hint = f". In code, {_CHECKER}" if group == "checkers" else ""
            raise PolicyError(f"expected a name, or a map of name and options{hint}")
        if isinstance(target, type):
            try:
                target = target(**options)
            except ValidationError:
                raise  # the policy loader formats these, without their input values
            except (TypeError, ValueError) as error:
                raise PolicyError(f"{name}: {error}") from None
        elif options:
            raise PolicyError(f"{name} takes no options")
        if group == "checkers" and not _is_checker(target):
            raise PolicyError(f"{name} is not a checker: {_CHECKER}")
        return cls(name, options, target)

    def document(self) -> str | dict[str, Any]:
        return {"name": self.name, **self.options} if self.options else self.name


def _import_path(thing: object) -> str:
    """The name under which a policy records an object that was passed in code."""
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}:{named.__qualname__}"


def _is_checker(thing: object) -> bool:
    return hasattr(thing, "against_sources") or hasattr(thing, "against_probes")

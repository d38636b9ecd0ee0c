"""A model as a policy names it."""

import os
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from guardrail.base import plugins
from guardrail.base.errors import unknown
from guardrail.base.options import Options, Problem
from guardrail.values.model import Model

_ONLY_FOR = {
    "base_url": ("openai", "langchain"),
    "api_key_env": ("openai", "langchain"),
    "device": ("transformers",),
    "dtype": ("transformers",),
    "revision": ("transformers",),
}
_OUR_PROVIDERS = ("openai", "langchain", "transformers")
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


def expanded(written: str) -> str:
    """With the environment's value in the place of each ``${NAME}``."""
    if "${" in _REFERENCE.sub("", written) or re.fullmatch(r"\$[A-Z_]+", written):
        raise Problem("write an environment variable as ${NAME}, with nothing else inside")
    return _REFERENCE.sub(_value_of, written)


def _value_of(reference: re.Match[str]) -> str:
    if not (value := os.environ.get(reference[1], "").strip()):
        raise Problem(f"the environment variable {reference[1]} is not set")
    return value


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Problem("expected an address that starts with http:// or https://")
    if parts.password:
        raise Problem("keys come from the environment only; take the password out of the address")
    return url


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise Problem("expected the name of an environment variable, not the key itself")
    return name


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Variable = Annotated[str, AfterValidator(_variable)]


class ModelSpec(Options):
    """A model, and how to reach it."""

    provider: str
    """openai (any compatible API), transformers, langchain, or an installed plug-in."""
    name: str = Field(min_length=1)
    base_url: HttpUrl | None = None
    api_key_env: Variable | None = None
    """The environment variable that holds the key."""
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Defaults for every request, such as temperature and max_tokens."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for the provider's adapter."""

    @field_validator("name", "base_url", mode="before")
    @classmethod
    def _from_the_environment(cls, written: object) -> object:
        return expanded(written) if isinstance(written, str) else written

    @field_validator("provider")
    @classmethod
    def _is_installed(cls, provider: str) -> str:
        if ":" in provider:
            return provider
        if provider.lower() not in plugins.names("providers"):
            raise Problem(unknown("provider", provider, plugins.names("providers")))
        return provider.lower()

    @field_validator("params", "options")
    @classmethod
    def _holds_no_key(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values:
            if key.lower().endswith(("api_key", "secret", "password")) or key == "token":
                raise Problem("keys come from the environment only; use api_key_env", key)
        return values

    @model_validator(mode="after")
    def _suits_the_provider(self) -> Self:
        for key, providers in _ONLY_FOR.items():
            is_ignored = self.provider in _OUR_PROVIDERS and self.provider not in providers
            if is_ignored and getattr(self, key) is not None:
                raise Problem(f"{key} has no meaning for the provider {self.provider}", key)
        return self

    @property
    def is_black_box(self) -> bool:
        return self.provider in ("openai", "langchain")

    def build(self) -> Model:
        model: Model = plugins.find("providers", self.provider)(self)
        return model

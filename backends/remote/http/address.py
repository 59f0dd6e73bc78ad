"""Where an endpoint is, and the credentials that belong to it alone."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from forkpoint.backends.redaction import KEY_LIKE, SECRET_NAME, Secrets
from forkpoint.backends.remote.dialects import DIALECTS, Dialect, DialectOverrides, for_host
from forkpoint.core.errors import ConfigError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_HIDDEN = "[key]"


@dataclass(slots=True)
class Address:
    base: str
    """The OpenAI base URL, without credentials, query or a trailing slash."""
    query: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    client: AsyncOpenAI | None = field(default=None, repr=False)
    """The user's own client. It sends the requests, with its credentials, proxies and certificates."""
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    _keys_in_path: list[str] = field(default_factory=list, repr=False)
    """Some gateways take one there. `base` has a placeholder for each, since messages show it."""

    @classmethod
    def parse(cls, url: str) -> Address:
        try:
            parts = urlsplit(url.strip())
            _ = parts.port
        except ValueError:
            parts = urlsplit("")
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or re.search(r"\s", parts.netloc)
            or _has_key_after_space(url)
        ):
            raise ConfigError("The backend's URL is malformed. It should look like http://localhost:8000/v1.")
        path = re.sub(r"(/chat)?/completions$|^/api/(chat|generate)$", "", parts.path.rstrip("/"))
        path = path or ("/openai/v1" if for_host(parts.hostname) is DIALECTS["azure"] else "/v1")
        if any(SECRET_NAME.search(name) for name, _ in parse_qsl(parts.query)):
            raise ConfigError("The URL's query holds a key, and URLs get logged. Use api_key= or headers=.")
        keys = [segment for segment in path.split("/") if KEY_LIKE.fullmatch(segment)]
        shown = "/".join(_HIDDEN if segment in keys else segment for segment in path.split("/"))
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        address = cls(origin + shown, dict(parse_qsl(parts.query)), _keys_in_path=keys)
        for secret in (*keys, unquote(parts.password or parts.username or "")):
            address.secrets.add(secret)
        if parts.username is not None and (parts.username or parts.password):
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            address.headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        return address

    @classmethod
    def of_client(cls, client: AsyncOpenAI, model: str | None) -> Address:
        address = cls.parse(str(client.base_url))
        address.query = {name: str(value) for name, value in client.default_query.items()}
        address.client = client
        if "api-version" in address.query and address.base.endswith("/openai"):
            if model is None:
                raise ConfigError("An Azure client needs a deployment. Set model to its name.")
            address.base += f"/deployments/{quote(model, safe='')}"
        return address

    @property
    def host(self) -> str:
        return urlsplit(self.base).hostname or ""

    @property
    def vendor(self) -> Dialect | None:
        """The dialect that the address alone gives away."""
        return for_host(self.host) or (DIALECTS["azure"] if "api-version" in self.query else None)

    @property
    def root(self) -> str:
        """The URL under which a server keeps the routes that are not OpenAI's."""
        return re.sub(r"/(v1|beta)$", "", self.base)

    def authorize(self, api_key: str | None, headers: Mapping[str, str], overrides: DialectOverrides) -> None:
        """Add the user's key and headers. A vendor's variable serves only that vendor's host, over TLS."""
        vendor = overrides.over(for_host(self.host) or overrides.named or Dialect())
        if not (api_key or self.client) and vendor.serves(self.host) and self.base.startswith("https:"):
            api_key = os.environ.get(vendor.key_variable or "")
        if api_key and api_key.strip():
            header = overrides.over(overrides.named or self.vendor or Dialect()).key_header.lower()
            self.headers[header] = ("Bearer " if header == "authorization" else "") + api_key.strip()
        self.headers.update({name.lower(): value.strip() for name, value in headers.items()})
        for name, value in self.headers.items():
            if not re.fullmatch(r"[^\s:]+", name):  # it may be a whole header line, key and all
                raise ConfigError('A header\'s name has a space or a colon. Write {"Name": "value"}.')
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(
                    f"The {name} header has a line break or a non-ASCII character. Copy it anew."
                )
        self.secrets.add_fields(self.headers)
        self.secrets.add_fields(self.query)

    def to_send(self, url: str) -> str:
        """A URL that is built on `base`, with the keys back in its path."""
        for key in self._keys_in_path:
            url = url.replace(_HIDDEN, key, 1)
        return url


def _has_key_after_space(url: str) -> bool:
    return any(KEY_LIKE.fullmatch(word) for word in url.split()[1:])

"""Who may reach the server: the listening address, the token, and web pages."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache

from advms.deploy.limits import Refusal
from advms.errors import AdvmsError

TOKEN_VARIABLE = "ADVMS_TOKEN"


@dataclass(frozen=True)
class Access:
    token: bytes | None
    host_names: frozenset[str]

    @classmethod
    def from_environment(cls, host_names: Iterable[str]) -> "Access":
        token = os.environ.get(TOKEN_VARIABLE)
        # An empty value is a secret that failed to load, not a wish for no token.
        if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
            raise AdvmsError(f"{TOKEN_VARIABLE} is set, so it must be one word of printable ASCII characters.")
        return cls(token.strip().encode() if token else None, frozenset(map(_without_port, ["localhost", *host_names])))

    def require_no_foreign_page(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise Refusal(403, "The server does not answer web pages of another origin.")
        # A page that points its own domain at this address has a matching Origin, but cannot know a token.
        if self.token is None and (name := _without_port(host)) not in self.host_names and not _is_address(name):
            raise Refusal(
                403, f"The server does not answer to the name {name!r}. Start it with --allow-host NAME or a token."
            )

    def require_token(self, headers: Mapping[str, str]) -> None:
        if self.token is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token):
            raise Refusal(401, "Send the token as 'Authorization: Bearer TOKEN'.", {"www-authenticate": "Bearer"})


def bind(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    """A socket that does not listen yet. The check is on the address itself, whatever name stands for it."""
    if not 0 <= port < 2**16:
        raise AdvmsError(f"The port must be from 0 to 65535, not {port}.")
    with ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
            family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            if not (beyond_loopback or ipaddress.ip_address(address[0]).is_loopback):
                raise AdvmsError(
                    f"Other machines could reach {host}, and any of them could query the pool. Set {TOKEN_VARIABLE} to "
                    "a secret, or pass --allow-anonymous (allow_anonymous=True) if something else controls access."
                )
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            # It allows a quick restart, but on Windows it would let another program take the port.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            raise AdvmsError(f"Cannot listen on {host!r}, port {port}: {error}") from error
        on_failure.pop_all()
    return bound


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower().removesuffix(".")


@lru_cache(maxsize=16)
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True

"""The listening socket and the access policy. Quick to import, so invalid flags fail early."""

import os
import re
import secrets
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from llmrun.core.errors import Error

WILDCARD = "*"
_LISTEN_BACKLOG = 2048
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/?#*]+")


class AccessPolicy:
    def __init__(
        self, host: str, *, api_key: str | None = None, no_auth: bool = False,
        allow_hosts: Sequence[str] = (), allow_origins: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.address = _resolve_host(host)
        self._api_key = None if api_key is None else os.fsencode(api_key.strip())
        if self._api_key == b"":
            raise Error("the API key is empty")
        if self._api_key and no_auth:
            raise Error("--no-auth contradicts the API key from --api-key or LLMRUN_API_KEY")
        if not (self.address.is_loopback or self._api_key or no_auth):
            raise Error(
                f"--host {host} is not a loopback address, so it requires --api-key or "
                "LLMRUN_API_KEY; to disable authentication, pass --no-auth"
            )
        self._allowed_hosts = {"localhost", host.lower(), *map(_normalize_host, allow_hosts)}
        if not self.address.is_loopback:
            hostname = socket.gethostname().lower()
            short_name = hostname.partition(".")[0]
            self._allowed_hosts |= {hostname, short_name, f"{short_name}.local"}
        self.allowed_origins = [_normalize_origin(origin) for origin in allow_origins]

    def is_host_allowed(self, header: str) -> bool:
        """DNS rebinding needs a name that the attacker controls, so IP addresses are safe."""
        name = _parse_host_name(header)
        if name is None:
            return False
        if self._allowed_hosts & {name, WILDCARD}:
            return True
        try:
            return ip_address(name).is_loopback or not self.address.is_loopback
        except ValueError:
            return False

    def is_origin_allowed(self, header: str) -> bool:
        return header in self.allowed_origins or WILDCARD in self.allowed_origins

    def is_key_valid(self, api_key: str) -> bool:
        """`api_key` comes from a header, which is decoded as Latin-1."""
        key_bytes = api_key.encode("latin-1").strip()
        return self._api_key is None or secrets.compare_digest(key_bytes, self._api_key)


def create_listener(address: IPv4Address | IPv6Address, port: int) -> socket.socket:
    is_ipv6 = address.version == 6
    try:
        listener = socket.create_server(
            (str(address), port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=_LISTEN_BACKLOG,
            dualstack_ipv6=is_ipv6 and address.is_unspecified,
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Error(f"cannot listen on {address}, port {port}: {cause}") from None
    # Accepted sockets inherit this. Nagle's algorithm can delay a small write by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _resolve_host(host: str) -> IPv4Address | IPv6Address:
    """Prefers IPv4."""
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Error(f"--host {host!r} is not an IP address or a resolvable name") from None
    *_, (address, *_) = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    return ip_address(address)


def _parse_host_name(header: str) -> str | None:
    match = _HOST_PATTERN.fullmatch(header.lower())
    return match and (match[1] or match[2])


def _normalize_host(host: str) -> str:
    name = host if host == WILDCARD else _parse_host_name(host)
    if name is None:
        raise Error(f"--allow-host takes a name like llm.example.com, not {host!r}")
    return name


def _normalize_origin(origin: str) -> str:
    """Return a browser's serialization: lower case, without a trailing slash or default port."""
    normalized = origin.lower().removesuffix("/")
    if normalized != WILDCARD and not _ORIGIN_PATTERN.fullmatch(normalized):
        raise Error(f"--allow-origin takes an origin like http://localhost:3000, not {origin!r}")
    default_port = {"http": ":80", "https": ":443"}.get(normalized.partition(":")[0], "")
    return normalized.removesuffix(default_port)

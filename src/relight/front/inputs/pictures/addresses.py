"""Decides from which hosts and addresses a picture may be fetched."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from relight.core.errors import StartupError
from relight.front.inputs.pictures.errors import PictureError

ANY_PUBLIC_HOST = "*"
GLOBAL_UNICAST, NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# `is_global` passes these, in some releases of Python. The last is a service that Azure gives each of its machines.
NOT_PUBLIC = [ip_network(each) for each in ("192.0.0.0/24", "2002::/16", "168.63.129.16/32")]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """Say whether an address belongs to the internet. One that stands for an IPv4 address is judged by that."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in each for each in NOT_PUBLIC)


class HostRules:
    """A host that `--allowed-media-domains` lists may have any address. Any other, if it is allowed, a public one."""

    def __init__(self, allowed: list[str] | None) -> None:
        self._allows_public = not allowed or ANY_PUBLIC_HOST in allowed
        self._listed = {_checked_name(name) for name in allowed or () if name != ANY_PUBLIC_HOST}

    def check_url(self, url: URL) -> None:
        """Refuse a URL for what shows before its host is resolved."""
        host = url.raw_host
        if url.scheme not in ("http", "https") or not host:
            raise PictureError("has a URL, or a redirect, that names no http or https host")
        if self._is_listed(host):
            return
        if not self._allows_public:
            raise PictureError(f"is at {host}, which --allowed-media-domains does not list")
        if ":" in host or host.replace(".", "").isdigit():  # aiohttp connects to such a host without resolving it
            self.check_address(host, host)

    def check_address(self, host: str, address: str) -> None:
        """Refuse an address that `host` has. The message does not show it."""
        try:
            is_allowed = self._is_listed(host) or is_public(ip_address(address))
        except ValueError:  # such as 127.1, which a socket would accept
            is_allowed = False
        if not is_allowed:
            raise PictureError(f"is at {host}, which has no public address; --allowed-media-domains can allow it")

    def _is_listed(self, host: str) -> bool:
        return host.rstrip(".") in self._listed


def _checked_name(name: str) -> str:
    """Return a host as a URL has it: in lower case, and in ASCII."""
    try:
        host = URL.build(host=name.strip("[]")).raw_host
    except ValueError:
        host = None
    if not host or "*" in host:
        raise StartupError(
            f"allowed_media_domains takes hosts with no scheme, port or wildcard, such as cdn.example.com, got {name!r}"
        )
    return host.rstrip(".")

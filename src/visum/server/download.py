"""Fetching a picture from a public address."""

import asyncio
import socket
from collections.abc import Callable
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

import visum
from visum.errors import ImageError
from visum.server import settings as limits

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Protocol assignments and tunnels, which some releases of Python call global.
_RESERVED = [ip_network(text) for text in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")]
_tls = cache(httpx.create_ssl_context)


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(int(address) & 0xFFFFFFFF)
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _RESERVED)


async def download(address: str, name: str, charge: Callable[[int], None]) -> bytes:
    """The caller limits the time. `charge` is told of the bytes as they come."""
    try:
        url = httpx.URL(address)
        for _ in range(limits.MOST_REDIRECTS + 1):
            # A client of its own for each hop, which no proxy setting or earlier connection can divert.
            async with httpx.AsyncHTTPTransport(verify=_tls(), trust_env=False) as transport:
                response = await _get(transport, url, name)
                if not response.has_redirect_location:
                    return await _content(response, name, charge)
                url = url.join(response.headers["location"])
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        raise _failure(name, str(error) or type(error).__name__) from None
    raise _failure(name, f"more than {limits.MOST_REDIRECTS} redirects")


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL, name: str) -> httpx.Response:
    """The name is resolved once, and the connection goes to an address that was checked."""
    if url.scheme not in ("http", "https") or not url.host:
        raise _failure(name, "it is not an http or https address")
    host = url.raw_host.decode("ascii")
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(map(is_public, addresses)):
        raise _failure(name, f"{url.host} is a private address")
    headers = {"Host": url.netloc.decode("ascii"), "User-Agent": f"visum/{visum.__version__}", "Accept": "*/*"}
    headers["Accept-Encoding"] = "identity"
    extensions = {"sni_hostname": host, "timeout": {"connect": limits.DOWNLOAD_SECONDS / len(addresses)}}
    while True:
        request = httpx.Request("GET", url.copy_with(host=addresses.pop(0)), headers=headers, extensions=extensions)
        try:
            return await transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            if not addresses:
                raise


async def _content(response: httpx.Response, name: str, charge: Callable[[int], None]) -> bytes:
    if response.status_code != 200:
        raise _failure(name, f"its server answered {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_raw():
        if len(content) + len(chunk) > limits.LARGEST_DOWNLOAD:
            raise _failure(name, f"it is over the limit of {limits.LARGEST_DOWNLOAD >> 20} MiB")
        charge(len(chunk))
        content += chunk
    return bytes(content)


def _failure(name: str, cause: str) -> ImageError:
    return ImageError(f"{name} cannot be downloaded: {cause}. Send it as a data URL.")

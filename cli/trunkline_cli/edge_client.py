"""The little HTTP that commands speak to an edge."""

import http.client
import ipaddress
import urllib.request
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 10


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def get(url: str, key: str | None, *, use_proxy: bool) -> bytes:
    """Raises OSError for any failure, and its subclass HTTPError for a status other than success."""
    request = urllib.request.Request(url)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(None if use_proxy else {}))
    try:
        with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except http.client.HTTPException as error:
        raise OSError(f"what answers there does not speak HTTP ({type(error).__name__})") from error

"""Reads a broker URL, or a list of them, without ever repeating what it holds."""

import re
from urllib.parse import urlsplit

import pika

from fanfold_shared.model.errors import UsageError

HEARTBEAT_SECONDS = 10
BLOCKED_SECONDS = 30

# Only a separator before a scheme counts, so that a password may hold a comma.
_BETWEEN_URLS = re.compile(r"[,;\s]+(?=\w+://)")
_SHAPE = re.compile(
    r"""amqps?://
    ([^/?\#]*@)?                    # user and password
    ([\w.-]+|\[[0-9a-f:.]+\])       # host
    (:\d+)?
    (/[^/?\#@,;\s]*/?)?             # virtual host
    (\?[^@]*)?                      # options""",
    re.VERBOSE | re.IGNORECASE,
)


def parse_hosts(urls: str) -> list[pika.URLParameters]:
    each = _BETWEEN_URLS.split(urls.strip(",; \t\r\n"))
    return [
        _parse(url, f"Broker URL {number} of {len(each)}" if len(each) > 1 else "The broker URL")
        for number, url in enumerate(each, start=1)
    ]


def _parse(url: str, name: str) -> pika.URLParameters:
    # The errors of pika and urllib quote the URL, and so perhaps its password. None is passed on.
    malformed = UsageError(
        f"{name} is malformed. Write amqp://user:password@host:5672/vhost, or amqps:// for TLS, "
        "with commas between several. Percent-encode any / ? # @ [ ] in the password."
    )
    if not _SHAPE.fullmatch(url):
        raise malformed
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise malformed from None
    try:
        host = pika.URLParameters(url)
    except OSError:
        raise UsageError(
            f"{name} names a certificate or key that cannot be read. Check its ssl_options."
        ) from None
    except (ValueError, TypeError, SyntaxError, AttributeError):
        raise UsageError(
            f"{name} has an unknown or malformed option after its '?'. "
            "Use those of pika's URLParameters, such as heartbeat or ssl_options."
        ) from None
    if host.heartbeat is None:
        host.heartbeat = HEARTBEAT_SECONDS
    if host.blocked_connection_timeout is None:
        host.blocked_connection_timeout = BLOCKED_SECONDS
    return host

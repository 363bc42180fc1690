"""Sends alerts to chat services and mail through Apprise, which knows the shape that each takes."""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from fanfold_shared.model.alert import Alert
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.settings import Settings

# These refuse the webhook's JSON, or worse, answer 200 and drop it.
_OWN_SHAPES = {
    "open.feishu.cn": "feishu://TOKEN",
    "open.larksuite.com": "lark://TOKEN",
    "oapi.dingtalk.com": "dingtalk://TOKEN",
    "qyapi.weixin.qq.com": "wecombot://KEY",
    "discord.com": "discord://ID/TOKEN",
    "discordapp.com": "discord://ID/TOKEN",
    "chat.googleapis.com": "gchat://SPACE/KEY/TOKEN",
    "logic.azure.com": "workflows://HOST/WORKFLOW/SIGNATURE",
    "powerplatform.com": "workflows://HOST/WORKFLOW/SIGNATURE",
}
# An error's text may hold what a service would take for a mention or a link.
_MARKUP = re.compile(r"<(?=[@!#]|/?at\b|users/|https?:)|@(?=everyone|here|channel|all\b)")


def receivers(settings: Settings) -> dict[str, Callable[[Alert], object]]:
    """Raises now for a receiver that no alert could reach. No error shows a URL: it is a secret."""
    hook = urlsplit(settings.alert_webhook or "")
    for host, form in _OWN_SHAPES.items():
        if f".{hook.hostname}".endswith(f".{host}") and not hook.path.endswith("/slack"):
            raise UsageError(
                f"{host} does not take the JSON that FANFOLD_ALERT_WEBHOOK gets. Install "
                f"fanfold[alerts], and set FANFOLD_ALERT_URLS={form} in its place."
            )
    if not (urls := (settings.alert_urls or "").split()):
        return {}
    try:
        from apprise import Apprise
    except ImportError:
        raise UsageError("FANFOLD_ALERT_URLS needs Apprise. Install fanfold[alerts].") from None

    logging.getLogger("apprise").setLevel(logging.CRITICAL)  # it logs URLs
    found: dict[str, Callable[[Alert], object]] = {}
    for number, url in enumerate(urls, 1):
        if not (service := Apprise()).add(url):
            raise UsageError(
                f"Apprise cannot read URL {number} of FANFOLD_ALERT_URLS. Write each as its "
                "manual does, such as slack://A/B/C or discord://ID/TOKEN, with spaces between."
            )
        found[f"alert URL {number}"] = partial(_send, service)
    return found


def _send(service: Any, alert: Alert) -> None:
    body = _MARKUP.sub("\\g<0>\u200b", str(alert))
    title = f"Fanfold: {alert.kind}, {alert.job}"
    if not service.notify(body, title, notify_type="failure", body_format="text"):
        raise ConnectionError("the service refused it, or did not answer")

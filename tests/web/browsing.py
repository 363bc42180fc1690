"""A user of the dashboard in a real browser, and the conditions under which that user works."""

import itertools
import os
import time
from typing import NamedTuple

from playwright.sync_api import expect

expect.set_options(timeout=45_000)
_MOST_TABS = 400


class Conditions(NamedTuple):
    kind: str  # of database
    tls: bool  # behind a proxy
    phone: bool
    keyboard: bool  # alone

    def __str__(self):
        return "-".join([self.kind, *(name for name in self._fields[1:] if getattr(self, name))])


_KINDS = ("sqlite", "postgres", "mariadb")
_EVERY = [Conditions(*each) for each in itertools.product(_KINDS, *[(False, True)] * 3)]
# Any three in a row have every database and every condition, and all nine have each pair of them.
_SPREAD = [
    Conditions(_KINDS[n % 3], *((n + n // 3) % 3 == which for which in range(3))) for n in range(9)
]


def conditions_for(position, **pinned):
    """One set for a test, by its position, or all of them with FANFOLD_TEST_EVERY_CONDITION=1."""
    is_full = os.environ.get("FANFOLD_TEST_EVERY_CONDITION")
    chosen = _EVERY if is_full else [_SPREAD[position % len(_SPREAD)]]
    return list(dict.fromkeys(each._replace(**pinned) for each in chosen))


class User:
    """Act through these methods, which keep to the conditions, and look through `page`."""

    def __init__(self, page, conditions, app, start):
        self.page, self.conditions, self.app, self._start = page, conditions, app, start
        self.base = self.proxy = None

    def serve(self, app=None, proxy=False):
        """Start the dashboard. A proxy needs a token, so an app with none gets one, signed in."""
        self.base, self.proxy, token = self._start(app or self.app, proxy)
        if token:
            self.page.request.post(f"{self.base}/sign-in", form={"token": token}, max_redirects=0)

    def visit(self, path):
        if not self.base:
            self.serve()
        self.page.goto(self.base + path)
        self.check_width()

    def press(self, target):
        """A locator, or the whole name of a button or a link. Waits for any page that it loads."""
        if isinstance(target, str):
            button = self.page.get_by_role("button", name=target, exact=True)
            target = button.or_(self.page.get_by_role("link", name=target, exact=True))
        if self.conditions.keyboard:
            self._tab_to(target)
            target.press("Space" if target.get_attribute("type") == "checkbox" else "Enter")
        else:
            target.click()
        self.page.wait_for_load_state()

    def fill(self, label, value):
        """A locator or a label. For a list of choices, `value` is the label of one."""
        field = self.page.get_by_label(label) if isinstance(label, str) else label
        if self.conditions.keyboard:
            self._tab_to(field)
        if field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(label=value)
        else:
            field.fill(value)

    def until_shown(self, text, selector="main"):
        """Wait for the page's own refreshes to bring the text, and skip the pauses between them."""
        deadline, part = time.monotonic() + 60, self.page.locator(selector)
        while text not in (shown := part.inner_text()):
            assert time.monotonic() < deadline, f"{text!r} is not in {shown!r}"
            self.page.clock.fast_forward(2_000)
            self.page.wait_for_timeout(100)

    def check_width(self):
        fits = self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert fits, f"{self.page.url} is wider than the screen"

    def _tab_to(self, target):
        expect(target).to_be_visible()
        element = target.element_handle()
        where = """wanted => wanted === document.activeElement ? null
            : wanted.compareDocumentPosition(document.activeElement) & 4 ? 'Shift+Tab' : 'Tab'"""
        for _ in range(_MOST_TABS):
            if not (key := element.evaluate(where)):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"The keyboard does not reach {target}")

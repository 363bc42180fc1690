"""The manual's pages, and the code in them."""

import re

from tests.processes import ROOT

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text()


def blocks(page, *languages):
    return [code for language, code in _FENCED.findall(text_of(page)) if language in languages]


def prose(page):
    return _FENCED.sub("", text_of(page))


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))

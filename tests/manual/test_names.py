"""Whatever the pages link to or name exists, and the reference leaves nothing out."""

import ast
import inspect
import re

import pytest
import typer.main

import fanfold
from fanfold import reconcile, testing
from fanfold.cli import cli
from fanfold_shared.model import limits
from fanfold_shared.model.jobs import Options
from fanfold_shared.model.settings import Settings
from fanfold_shared.sources import integers, protocol
from tests.manual.pages import PAGES, ROOT, blocks, prose, spans, text_of

PROGRAM = typer.main.get_command(cli)
REFERENCE = "docs/reference.md"
each_page = pytest.mark.parametrize("page", PAGES)


def options_of(command):
    return {"--help", *(option for param in command.params for option in param.opts)}


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), target


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in text_of("README.md")] == ["README.md"]


@each_page
def test_commands_and_their_options_exist(page):
    shell = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    for line in [*shell.splitlines(), *spans(page)]:
        if found := re.search(r"(?:^|\s)(?<!from )fanfold\s+([a-z]+)([^#]*)", line):
            name, rest = found.groups()
            assert name in PROGRAM.commands, line
            assert set(re.findall(r"--[a-z-]+", rest)) <= options_of(PROGRAM.commands[name]), line
    known = options_of(PROGRAM).union(*map(options_of, PROGRAM.commands.values()))
    alone = {re.match(r"[a-z-]+", span)[0] for span in spans(page) if span.startswith("--")}
    assert alone <= known


@each_page
def test_python_compiles_with_real_imports_and_options(page):
    callables = {name: getattr(fanfold, name) for name in fanfold.__all__}
    callables |= {name: getattr(reconcile, name) for name in ("Side", "CsvFile")}
    callables |= {"app.trigger": fanfold.App.trigger, "app.run": fanfold.App.run}
    callables |= {"testing.run": testing.run, "testing.Clock": testing.Clock, "app.job": Options}
    for node in ast.walk(ast.parse("\n".join(blocks(page, "python")), page)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fanfold"):
            exec(ast.unparse(node), {})
        elif isinstance(node, ast.Call) and node.keywords and ast.unparse(node.func) in callables:
            taken = inspect.signature(callables[ast.unparse(node.func)]).parameters
            assert {each.arg for each in node.keywords} <= set(taken), ast.unparse(node)


def test_the_reference_has_every_name_option_command_and_setting():
    words = set(re.findall(r"\w+", " ".join(spans(REFERENCE))))
    variables = {f"FANFOLD_{name.upper()}" for name in Settings.model_fields}
    variables |= {each.envvar for command in PROGRAM.commands.values() for each in command.params}
    assert {*fanfold.__all__, *Options.model_fields, *PROGRAM.commands} <= words
    assert {word for word in words if word.startswith("FANFOLD_")} == variables - {None}


@pytest.mark.parametrize(
    ("what", "limit"),
    [
        ("Rows in a batch", limits.BATCH_ROWS),
        ("Rows set aside in a run", limits.FAILED_ROWS),
        ("Counters in a run", limits.COUNTERS),
        ("Params, as JSON", limits.PARAMS_BYTES // 1024),
        ("Levels of a source", protocol.MAX_LEVELS),
        ("Values in `Items`", integers.MAX_ITEMS),
    ],
)
def test_the_reference_states_the_limits_of_the_code(what, limit):
    assert re.search(rf"\| {what} \| {limit:,}[ ,;]", text_of(REFERENCE))

"""`manage.py fanfold ...` is the `fanfold` command, on the project's app."""

import os
import sys
from argparse import REMAINDER, ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandError

from fanfold.cli import cli, main

_APP = "fanfold.django.main:app"


class Command(BaseCommand):
    help = "Run any of Fanfold's commands, such as `run JOB` or `worker`."

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has applied these two already.
        own = ArgumentParser(add_help=False, allow_abbrev=False)
        own.add_argument("--settings")
        own.add_argument("--pythonpath")
        _, arguments = own.parse_known_args(argv[2:])
        # The children of `worker --processes` must find the project as manage.py did.
        os.environ.update(FANFOLD_APP=_APP, PYTHONPATH=os.pathsep.join(sys.path))
        main(arguments, f"{os.path.basename(argv[0])} fanfold")

    # For call_command.

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("arguments", nargs=REMAINDER)

    def handle(self, *_: Any, **options: Any) -> None:
        if status := cli(["--app", _APP, *options["arguments"]], standalone_mode=False):
            raise CommandError(f"fanfold ended with status {status}.", returncode=status)

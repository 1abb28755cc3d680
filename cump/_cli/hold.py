"""Keep a named domain, and so its resident models, alive until this is stopped."""

import argparse
import time

import cump

_RECHECK = 5.0  # Seconds between looks at whether the domain's keeper lives.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="what the programs give to cump.connect")


def run(args: argparse.Namespace) -> int:
    cump.connect(args.name)
    print(f"Holding the domain {args.name!r}. Ctrl-C lets it go.", flush=True)
    never = cump.Event()
    while not never.wait(0):
        time.sleep(_RECHECK)
    return 0

"""Run `megatron-kl COMMAND`. Nothing heavy is imported before the arguments are known to be good."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn

import megatron_kl
from megatron_kl import flags
from megatron_kl._support import USER_ERRORS, MissingExtraError, suggestion
from megatron_kl.app import options

WITH_OPTIONS = {
    "train": (options.TrainOptions, "GRPO or fine-tuning with KL regularisation, or distillation, on Megatron-Core"),
    "score": (options.ScoreOptions, "the KL, top-1 agreement and perplexities of two models, on text, chats or ids"),
    "bench": (options.BenchOptions, "time, memory and error of the ops, beside their installed peers"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


def build_parser() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="megatron-kl", description="KL regularisation for Megatron-Core.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=megatron_kl.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    for name, (kind, text) in WITH_OPTIONS.items():
        command = add(name, text)
        command.add_argument(
            "--config", type=expanduser, metavar="FILE", help="a YAML file of these options, which flags override"
        )
        flags.add_flags(command, kind)
    report = add("report", "one HTML page for training runs and score files")
    report.add_argument(
        "runs", nargs="+", type=expanduser, metavar="RUN", help="a folder of train's, or a file of score's"
    )
    report.add_argument(
        "--output",
        default="report.html",
        type=expanduser,
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    report.add_argument(
        "--worst", type=int, default=20, metavar="N", help="tokens and sequences to show (default: %(default)s)"
    )
    run = add("run", "run an unmodified script of Megatron-LM or Megatron Bridge, with our head and KL")
    run.add_argument("script", type=expanduser, help="such as pretrain_gpt.py or train_rl.py")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's; see SCRIPT --help")
    add("doctor", "versions, devices, hosts and a numerical self-check")
    return parser, commands.choices


def parse(argv: Sequence[str]) -> tuple[str, Any]:
    """Return the command, and its checked options."""
    parser, commands = build_parser()
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        known = commands[namespace.command]._option_string_actions
        raise ValueError(f"unknown argument {unknown[0]}.{suggestion(unknown[0].split('=')[0], known)}")
    if namespace.command not in WITH_OPTIONS:
        return namespace.command, namespace
    kind, _ = WITH_OPTIONS[namespace.command]
    from_file = flags.read_config(Path(namespace.config), kind) if namespace.config else {}
    chosen: Any = flags.from_namespace(kind, namespace, from_file)
    chosen.check()
    return namespace.command, chosen


def _is_users(error: BaseException) -> bool:
    """A ValueError from deep inside a library is a bug, and needs its traceback."""
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    ours = origin.is_relative_to(Path(megatron_kl.__file__).parent)
    return isinstance(error, OSError | MissingExtraError) or (isinstance(error, USER_ERRORS) and ours)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        with contextlib.suppress(OSError):  # as Python's own does: a closed pipe must not end a step
            print(f"megatron-kl: warning: {message}", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    command = None
    try:
        command, chosen = parse(sys.argv[1:] if argv is None else argv)
        if command != "run":
            warnings.showwarning = _show_warning
        importlib.import_module(f"megatron_kl.app.{command}").main(chosen)
    except Exception as error:
        if _is_users(error) and not os.environ.get("MEGATRON_KL_TRACEBACK"):
            rank = f" (rank {os.environ['RANK']})" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
            sys.stderr.write(f"megatron-kl{rank}: error: {error}\n")
        else:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        if "WORLD_SIZE" in os.environ and command is not None:
            for helper in multiprocessing.active_children():  # a reward's pool, say, would outlive this rank
                helper.kill()
            os._exit(1)  # an orderly exit could wait for ever on a collective that this rank has left
        raise SystemExit(1) from None

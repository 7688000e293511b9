"""The `kithara-lite` command: choose a command, load its config, run it, and turn errors into a few lines."""

import argparse
import contextlib
import errno
import importlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn, TextIO

from kithara_lite import __version__
from kithara_lite.console import console, discard, optional, output_optional, printable, warn
from kithara_lite.errors import TemporaryError, UserError, suggest
from kithara_lite.interrupts import INTERRUPTED, exit_soon_after_ctrl_c
from kithara_lite.locations import CACHE_VARIABLE

# Each is a module in this folder with TAKES_CONFIG, add_arguments(parser) and run(args).
COMMANDS = {
    "init": "Read a file of examples, and write a config that trains on it.",
    "train": "Train, evaluate, save and export. The same command again resumes.",
    "sweep": "Try several settings, drop the losers early, and end with the best one's run.",
    "data": "Show the examples as the model will see them, and which tokens are trained.",
    "plan": "Estimate memory and choose a TPU slice, without weights or data.",
    "evaluate": "Measure the loss and task metrics on data.eval, or run lm-eval's tasks.",
    "compare": "Set runs side by side: what differs in their configs, their results, and their curves.",
    "generate": "Answer a prompt, or every row of a file, with the run's latest checkpoint.",
    "chat": "Talk with the run's latest checkpoint in the terminal.",
    "export": "Write the latest checkpoint as an adapter, a merged model or a KerasHub preset.",
    "configs": "List the shipped recipes, or print one to copy.",
    "launch": "Write a job for a TPU VM, Vertex AI, GKE or Slurm, and submit it if asked.",
    "doctor": "Check this machine's installation and devices.",
}
RUN_AGAIN = 75  # EX_TEMPFAIL: a scheduler should run the same command again
_MAKING_FILES = ("train", "sweep", "export")  # their work goes on when nobody reads what they print
_USING_A_RUN = ("train", "evaluate", "generate", "chat", "export")  # which a sweep may have chosen
_TRACEBACK_VARIABLE = "KITHARA_LITE_TRACEBACK"
_PATH_MISTAKES = (errno.EACCES, errno.EROFS, errno.EEXIST, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class _LastWins(argparse.Action):
    """argparse's plain `store`, with a word about the value that it drops."""

    _is_given = False

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self._is_given and (earlier := getattr(args, self.dest)) != value:
            warn(f"{flag} takes one value, and is given twice. Using {value}, and not {earlier}.")
        self._is_given = True
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return its exit status."""
    if argv is None:
        exit_soon_after_ctrl_c()
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 - it is None after `>&-`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log in an ASCII locale must not end a run
    with optional(sys.stderr) as errors, contextlib.redirect_stderr(errors or io.StringIO()):
        status = _exit_status(list(sys.argv[1:] if argv is None else argv))
    if argv is None and status == INTERRUPTED:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # an ordinary exit would wait for the compiler's thread, and can crash in it
    return status


def _exit_status(argv: list[str]) -> int:
    try:
        _dispatch(argv)
        sys.stdout.flush()  # so that a closed pipe or a full disk is met here, not at exit
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        discard(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        message = _explain(error) if isinstance(error, OSError) else str(error)
        print(f"Error: {printable(message)}", file=sys.stderr)
        if isinstance(error, TemporaryError):
            return RUN_AGAIN
        return 1 if isinstance(error, OSError) and error.errno not in _PATH_MISTAKES else 2
    return 0


def _dispatch(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "help"):
        commands = "".join(f"  {command:<10}{summary}\n" for command, summary in COMMANDS.items())
        print(
            f"usage: kithara-lite COMMAND [--help] ...\n\n{commands}\n"
            "To start: kithara-lite init mine.csv --to mine.yaml\n"
            "With no data of your own: kithara-lite train --config quickstart.yaml"
        )
    elif name == "--version":
        print(f"kithara-lite {__version__}")
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggest(name, COMMANDS)}")
    else:
        command = importlib.import_module(f"kithara_lite.cli.{name}")
        _run(command, _parse(name, command, argv[1:]), name)


def _parse(name: str, command: ModuleType, argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog=f"kithara-lite {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.register("action", None, _LastWins)
    if command.TAKES_CONFIG:
        parser.add_argument("--config", required=True, help="a YAML file, or the name of a shipped recipe")
        parser.epilog = "Override any config key as key=value: optimizer.learning_rate=3e-4 lora=null"
    parser.add_argument("--json", action="store_true", help="print only JSON, and the rest to standard error")
    command.add_arguments(parser)
    args, rest = parser.parse_known_args(argv)
    if swallowed := vars(args).pop("overrides", None):  # by a flag that takes a list
        rest = [word for word in argv if word in rest + swallowed]
    for word in rest:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            flags = ["--help", *re.findall(r"--[\w-]+", parser.format_usage())]
            as_override = f" A config key takes no dashes: {flag.lstrip('-')}=VALUE." * command.TAKES_CONFIG
            parser.error(f"There is no flag {flag}. {suggest(flag, flags)}{as_override}")
        if not command.TAKES_CONFIG:
            parser.error(f"{name} has no use for {word}.")
    if command.TAKES_CONFIG:
        from kithara_lite.config.loading import load_config

        args.config, args.overrides = load_config(args.config, rest), rest
    return args


def _run(command: ModuleType, args: argparse.Namespace, name: str) -> None:
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(_stdout_reserved()) if args.json else None
        if name in _MAKING_FILES:
            output = stack.enter_context(optional(output))
            stack.enter_context(output_optional())
        if name in _USING_A_RUN:
            from kithara_lite.config.sweep import with_best_settings

            args.config = with_best_settings(args.config)
        result = command.run(args)
        for item in [result] if isinstance(result, Mapping) else result or ():
            if output and not console.quiet:
                print(json.dumps(_strict(item), allow_nan=False), file=output, flush=True)


@contextlib.contextmanager
def _stdout_reserved() -> Iterator[TextIO]:
    """Yield standard output, while what anything else prints goes to standard error."""
    output = sys.stdout
    output.flush()
    with contextlib.ExitStack() as stack:
        if output is sys.__stdout__:  # child processes and C libraries write to the descriptor itself
            output = stack.enter_context(os.fdopen(os.dup(1), "w"))
            os.dup2(2, 1)
            stack.callback(os.dup2, output.fileno(), 1)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield output


def _strict(value: Any) -> Any:
    """A value as strict JSON can hold it, which has no NaN, infinity, arrays or paths."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(error: OSError) -> str:
    message = error.strerror or str(error) or type(error).__name__
    if error.filename is not None:
        message = f"{error.filename}: {message}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{message}. Free some space, or move output_dir or the cache (${CACHE_VARIABLE}) elsewhere."
    if error.errno in (errno.EACCES, errno.EROFS):
        return f"{message}. Change its permissions, or choose another place."
    return f"{message}\nSet {_TRACEBACK_VARIABLE}=1 to see where this happened."

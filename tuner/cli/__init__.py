"""The `tuner` command. A subcommand's module is imported only when it is asked for."""

import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

import tuner
from tuner.core.errors import BadInput, TunerError, summary

_OBJECTS_PER_COLLECTION = 100_000
_COMMANDS = {
    "bench": "bench:bench",
    "check": "offline:check",
    "compile": "offline:compile_ahead",
    "daemon": "daemon:daemon",
    "devices": "machine:devices",
    "disable": "inject:disable",
    "doctor": "machine:doctor",
    "enable": "inject:enable",
    "export": "exchange:export",
    "fleet": "fleet:fleet",
    "health": "machine:health",
    "import": "exchange:import_files",
    "list": "winners:list_winners",
    "lookup": "lookup:lookup",
    "plan": "lookup:plan",
    "report": "report:report",
    "revoke": "winners:revoke",
    "run": "inject:run",
    "show": "winners:show",
    "tune": "tune:tune",
    "wait": "daemon:wait",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, name = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tuner.__version__, prog_name="tuner")
def root() -> None:
    """Autotune Triton kernels in the background, and serve the winners at launch."""


def main() -> NoReturn:
    """Exit with 0 if done, 1 if it failed or timed out, and 2 for bad input."""
    # By default, the collector takes a third of the time of reading 100,000 winners.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        status = root.main(prog_name="tuner", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
            sys.exit(2)
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 1)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (TunerError, OSError) as error:
        _fail(summary(error, 1000), 2 if isinstance(error, BadInput) else 1)
    except Exception as error:
        from tuner.core.registry import plugin_fault

        if (fault := plugin_fault(error)) is None:
            raise
        _fail(fault, 1)
    sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int) -> NoReturn:
    from tuner.cli.output import printable

    click.echo(f"tuner: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)

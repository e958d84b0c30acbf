"""The `stallscope` command. A subcommand's module is imported only when it is called, to keep start-up quick."""

import importlib
import sys

import click

from stallscope.core.errors import InputError

# Name: what it does, and the extra that it needs. The module of that name holds a click command called `command`.
COMMANDS = {
    "demo": ("Run three nodes on this machine, disturb them, and explain the pauses.", "lab"),
    "init": ("Make the key file that every node gets a copy of.", None),
    "doctor": ("Show what this machine can measure, and how to get the rest.", None),
    "agent": ("Run the daemon that records this node.", None),
    "service": ("Install or remove the systemd units.", None),
    "status": ("Show the local agent and its peers.", None),
    "run": ("Trace a command, unchanged.", None),
    "attach": ("Follow an engine that is already running.", None),
    "probe": ("Send fixed requests to an OpenAI-compatible server, and record token times.", None),
    "collect": ("Pull a recording from every reachable agent.", None),
    "explain": ("Name the node and the cause of each pause.", "analysis"),
    "watch": ("Explain stalls as they happen.", "analysis"),
    "export": ("Hand a recording to other tools.", "analysis"),
    "experiment": ("Prove a cause by causing it.", "analysis"),
    "policy": ("Show, apply or release each node's power policy.", "analysis"),
    "power": ("Run the privileged part, which alone changes power settings.", None),
    "train": ("Run a training scheduler from a config file.", "schedulers"),
    "calibrate": ("Test whether a merge policy really spares the serving beside it.", "schedulers"),
    "gateway": ("Run an OpenAI-compatible proxy that takes the agents' advice.", "gateway"),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click looks for near misses only among the commands that are loaded
            raise click.NoSuchCommand(error.command_name, possibilities=COMMANDS, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (summary, _) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError:
            from .extras import require_extra

            # Checked only now, so that what a command can do without its extra still works. Commands import what is
            # heavy inside their function, so their name is known by now.
            if (name := ctx.invoked_subcommand) and (extra := COMMANDS[name][1]):
                require_extra(extra, name)
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stallscope")
def stallscope() -> None:
    """Find out which server paused your language model, and why."""


def main() -> None:
    try:
        stallscope(prog_name="stallscope")
    except InputError as error:
        click.echo(f"stallscope: {error}", err=True)
        sys.exit(2)

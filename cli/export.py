"""`stallscope export`: a recording in other tools' formats."""

import os
import sys
from pathlib import Path

import click

from stallscope.core.errors import InputError


@click.command("export")
@click.argument("paths", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option(
    "--format", "form", type=click.Choice(["otlp", "perfetto"]), default="otlp", help="Of the file.  [default: otlp]"
)
@click.option("-o", "--output", metavar="FILE", help="Write this file, or standard output for -.")
@click.option("--otlp-endpoint", metavar="URL", help="Send the spans there.")
@click.option(
    "--otlp-protocol",
    type=click.Choice(["grpc", "http/protobuf"]),
    help="How to send them.  [default: by the URL's port]",
)
@click.option("--all-operations", is_flag=True, help="A span for every operation, as Perfetto always gets.")
def command(
    paths: tuple[Path, ...],
    form: str,
    output: str | None,
    otlp_endpoint: str | None,
    otlp_protocol: str | None,
    all_operations: bool,
) -> None:
    """Hand a recording, with its stalls and their causes, to other tools.

    Each of PATHS is a recording or an agent's state folder. OTLP is written as JSON lines, which Jaeger's upload takes.
    With neither -o nor an endpoint, from the flag or from OTEL_EXPORTER_OTLP_ENDPOINT, it goes to standard output.
    """
    from stallscope.analysis.explanation import explain_segments, open_segments
    from stallscope.analysis.export import all_spans, send_spans, write_otlp
    from stallscope.analysis.perfetto import write_perfetto
    from stallscope.core.otel.settings import find_endpoint
    from stallscope.core.segments import SUFFIX
    from stallscope.core.text import printable

    endpoint = None
    if otlp_endpoint or (form == "otlp" and not output):
        endpoint = find_endpoint("traces", otlp_endpoint, otlp_protocol, os.environ)
    if otlp_endpoint and not endpoint:
        raise InputError("--otlp-endpoint was given, but OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns export off")
    if otlp_endpoint and form == "perfetto" and not output:
        raise InputError("an endpoint takes only OTLP: name a file for Perfetto with -o")
    if not (output or endpoint) and sys.stdout.isatty():
        raise InputError("name a file with -o, or an endpoint with --otlp-endpoint")
    if output and output.endswith(SUFFIX):
        raise InputError(f"{output}: files that end in {SUFFIX} are parts of recordings; choose another name")

    reader = open_segments(paths)
    explanation = explain_segments(reader)
    rejected = 0
    if output or not endpoint:
        batches = all_spans(reader, explanation, all_operations=all_operations or form == "perfetto")
        try:
            with click.open_file(output or "-", "wb") as file:
                if form == "perfetto":
                    write_perfetto(file, explanation.recording, batches)
                else:
                    write_otlp(file, batches)
                file.flush()
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            raise InputError(f"cannot write {output or 'the output'}: {error.strerror}") from error
    if endpoint:
        sent, rejected, reason = send_spans(endpoint, all_spans(reader, explanation, all_operations=all_operations))
        click.echo(
            f"sent {sent} spans to {endpoint}" + f"; it rejected {rejected}: {reason}" * bool(rejected), err=True
        )
    for warning in dict.fromkeys(explanation.recording.warnings):
        click.echo(f"warning: {printable(warning)}", err=True)
    sys.exit(1 if rejected else 0)

"""`otel-stopreason tokens`: converts a cap between providers whose tokenizers differ."""

import argparse
import os

from otel_stopreason._cli.arguments import parse_integer_argument
from otel_stopreason._cli.tokens.providers import PROVIDER_SYNTAX, PROVIDERS, parse_targets
from otel_stopreason._errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tokens` to `parser`."""
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="typical responses: text, code, JSON, JSON Lines or CSV; - for standard input",
    )
    parser.add_argument(
        "--provider",
        action="append",
        default=[],
        metavar=PROVIDER_SYNTAX,
        help=f"at least twice, first the provider that --cap is for; NAME is one of {', '.join(PROVIDERS)}",
    )
    for flag, default, help_text in (
        ("--cap", 1000, "the cap at the first provider (default: %(default)s)"),
        ("--samples", 20, "number of texts to send per content type (default: %(default)s)"),
        ("--per-minute", None, "maximum number of requests per minute to each provider"),
    ):
        parser.add_argument(flag, type=parse_integer_argument, default=default, metavar="N", help=help_text)
    parser.add_argument(
        "--field", metavar="NAME", help="the column or JSON field that holds the text, such as response.text"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the number of requests; send no text, make no paid call"
    )
    parser.add_argument("--yes", action="store_true", help="make paid calls without confirmation")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the report")


def execute(arguments: argparse.Namespace) -> int:
    """Sample the files, count the sample at each provider, and print the comparison."""
    # Imported here so that `--help` does not load rich, urllib3 and msgspec.
    from otel_stopreason._cli.tokens import output
    from otel_stopreason._cli.tokens.comparison import compare_counts
    from otel_stopreason._cli.tokens.sampling import sample_segments
    from otel_stopreason._cli.tokens.text_reader import TextReader
    from otel_stopreason._cli.tokens.token_counter import CounterGroup, TokenCounter

    console = output.create_stderr_console()
    targets = parse_targets(arguments.provider, os.environ)
    reader = TextReader(arguments.field)
    strata = sample_segments(reader.read_segments(arguments.files), arguments.samples)
    output.print_skipped_records(reader, console)
    if not strata:
        raise InputError(f"the input files contain no text: {', '.join(map(str, arguments.files))}")
    texts = [text for stratum in strata.values() for text in stratum.texts]

    counter_group = CounterGroup(targets, arguments.per_minute, console.print)
    counter_group.run_concurrently(TokenCounter.select_free_method)
    paid_call_count = output.print_plan(counter_group.counters, texts, console)
    if arguments.dry_run:
        return 0
    if paid_call_count and not arguments.yes:
        output.confirm_paid_calls(paid_call_count, console)
    with output.show_progress(len(texts) * len(targets), console) as advance_progress:
        all_counts = counter_group.run_concurrently(
            lambda counter: counter.count_texts(texts, advance_progress)
        )
    results = [compare_counts(strata, all_counts[0], counts, arguments.cap) for counts in all_counts[1:]]
    print_results = output.print_json if arguments.json else output.print_tables
    print_results(counter_group.counters, results, arguments.cap)
    return 0

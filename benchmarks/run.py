"""Runs every benchmark beside its peer, and prints one table. See scripts/benchmark."""

import argparse
import itertools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import chart
import tensord
from atomic_cases import atomic_cases
from bundle_cases import bundle_cases, report_attaching, report_growth
from call_cases import call_cases
from channel_cases import channel_cases
from checkpoint_cases import checkpoint_rows, report_checkpoints
from client_cases import grpc_cases, header_rows
from lock_cases import lock_cases
from memory_cases import PAUSE, large_put_cases, report_small_tensors
from model_cases import model_cases, report_memory
from op_cases import floor_cases, op_cases, report_ops
from pretrained_cases import pretrained_cases, report_pretrained_memory
from scale_cases import report_scale
from stream_cases import report_idle_streams, stream_cases
from swap_cases import report_swaps
from table_cases import report_tables, table_cases
from tensor_cases import report_start_up, tensor_cases
from timing import Row, measure, report


def cpp_rows(program: str, words: str) -> Iterator[Row]:
    for line in subprocess.check_output([program, f"--rows={words}"], text=True).splitlines():
        title, ours, theirs, target, label = line.split("\t")
        yield Row(f"C++: {title}", float(ours), float(theirs), float(target), label)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("words", nargs="?", default="", help="only the rows whose title has this")
    parser.add_argument("--chart", default="build/benchmarks.svg", help="where a full run draws")
    parser.add_argument("--pause", type=float, default=PAUSE, help="seconds between checkpoints")
    parser.add_argument("--program", required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    daemon = str(Path(options.program).with_name("tensord"))
    with tensord.temporary() as store:
        cases = (
            *tensor_cases(store),
            *op_cases(store),
            *floor_cases(store),
            *atomic_cases(store),
            *call_cases(store),
            *large_put_cases(store),
            *model_cases(store),
            *pretrained_cases(store),
            *bundle_cases(store),
            *lock_cases(store),
            *channel_cases(store),
            *stream_cases(store),
            *table_cases(store),
            *grpc_cases(store, Path(options.program).with_name("bare_read")),
        )
        ours = (measure(case) for case in cases if options.words in case.title)
        checkpoints = checkpoint_rows(daemon, options.words, options.pause)
        cpp = itertools.chain(cpp_rows(options.program, options.words), header_rows(options.words))
        rows = report(itertools.chain(cpp, ours, checkpoints))
        report_checkpoints(daemon, options.words)
        if options.words in "pretrained: memory and swaps":
            report_pretrained_memory()
            report_swaps(store)
        if options.words in "table: opening and memory":
            report_tables(store)
        if options.words in "stream: idle":
            report_idle_streams(store)
        report_ops(store, options.words)
        if options.words and options.words in "a million names":
            report_scale(daemon)
        if options.words:
            return
        report_start_up(store)
        report_memory(store)
        report_attaching(store)
        report_growth(store)
    report_small_tensors()
    report_scale(daemon)
    subprocess.run([options.program, "--figures"], check=True)
    chart.draw(rows, options.chart)
    print(f"The chart is in {options.chart}.")


if __name__ == "__main__":
    main()

"""The two jobs in Bytewax, with its stock connectors and tuned by hand. Neither checkpoints."""

import json
import operator
import os
from pathlib import Path

import bytewax.operators as op
from bytewax.connectors.files import DirSource, FileSink
from bytewax.dataflow import Dataflow
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
from bytewax.outputs import FixedPartitionedSink, StatefulSinkPartition

from benchmarks.records import by_hand


def stock(job, source, output):
    flow = Dataflow("stock")
    records = op.map("parse", op.input("read", flow, DirSource(Path(source))), json.loads)
    if job == "A":
        errors = op.filter("errors", records, lambda record: record["status"] >= 400)
        rows = op.map("add", errors, lambda record: record | {"kb": record["bytes"] / 1024})
    else:
        pairs = op.map("pair", records, lambda record: (record["host"], record["bytes"]))
        sums = op.reduce_final("sum", pairs, operator.add)
        rows = op.map("name", sums, lambda total: {"host": total[0], "bytes": total[1]})
    (path := Path(output, "out.jsonl")).touch()
    op.output("write", op.map("spell", rows, lambda row: ("", json.dumps(row))), FileSink(path))
    return flow


def tuned(job, source, output):
    """Blocks of 1 MiB are decoded to Structs, which then pass through its operators."""
    flow = Dataflow("tuned")
    blocks = op.input("read", flow, _Folder(source))
    if job == "A":
        errors = op.flat_map_batch("errors", blocks, by_hand.errors_in)
        added = op.map("add", errors, by_hand.add_kb)
        text = op.flat_map_batch("spell", added, lambda some: [by_hand.encode_lines(some)])
    else:
        pairs = op.flat_map_batch("pair", blocks, by_hand.transfers_in)
        text = op.map("spell", op.reduce_final("sum", pairs, operator.add), by_hand.as_line)
    op.output("write", op.key_on("gather", text, lambda _: ""), _Output(output))
    return flow


def fused(job, source, output):
    """The plain loop as one step, so that Bytewax handles only blocks and their sums."""
    flow = Dataflow("fused")
    blocks = op.input("read", flow, _Folder(source))
    if job == "A":
        text = op.flat_map_batch("errors", blocks, lambda some: map(by_hand.errors, some))
    else:
        pairs = op.flat_map_batch("presum", blocks, lambda some: by_hand.totals(some).items())
        text = op.map("spell", op.reduce_final("sum", pairs, operator.add), by_hand.as_line)
    op.output("write", op.key_on("gather", text, lambda _: ""), _Output(output))
    return flow


class _Folder(FixedPartitionedSource):
    def __init__(self, folder):
        self._folder = folder

    def list_parts(self):
        return sorted(os.listdir(self._folder))

    def build_part(self, step_id, for_part, resume_state):
        return _Blocks(by_hand.blocks(Path(self._folder, for_part)))


class _Blocks(StatefulSourcePartition):
    def __init__(self, blocks):
        self._blocks = blocks

    def next_batch(self):
        return [next(self._blocks)]

    def snapshot(self):
        return None


class _Output(FixedPartitionedSink):
    def __init__(self, folder):
        self._folder = folder

    def list_parts(self):
        return ["out.jsonl"]

    def build_part(self, step_id, for_part, resume_state):
        return _File(Path(self._folder, for_part).open("wb", buffering=0))


class _File(StatefulSinkPartition):
    def __init__(self, file):
        self._file = file

    def write_batch(self, values):
        self._file.writelines(values)

    def snapshot(self):
        return None

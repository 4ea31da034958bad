# The stored samples hold this job part of the way, so it must never change. In 0.1-via, workers a and
# b ran with --no-listen, so that release put a relay task on every stream between them.
name: ${NAME}
tasks:
  source: {uses: "sample_tasks:source", worker: a}
  totals:
    uses: aggregate
    with:
      by: [host]
      values: {n: count(), bytes: sum(bytes), largest: max(bytes)}
      window: {size: 400s, time_field: time}
    parallelism: 2
    inputs: [{from: source, via: {role: relay}}]
    worker: b
  collect: {uses: "sample_tasks:collect", inputs: [totals], worker: a}
  text: {uses: encode, with: {format: csv}, inputs: [source], worker: a}
  sum: {uses: checksum, inputs: [{from: text, via: {role: relay}}], worker: b}
  parse: {uses: decode, with: {format: csv, sample: 10}, inputs: [text], worker: b}
  double: {uses: map, with: {function: "sample_tasks:double"}, inputs: [parse], worker: b}
  overall:
    uses: aggregate
    with: {by: [host], values: {n: count(), bytes: sum(bytes)}}
    inputs: [{from: double, via: {role: relay}}]
    worker: a
  recollect: {uses: "sample_tasks:collect", inputs: [overall], worker: a}

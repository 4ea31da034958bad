# The stored samples hold this job twice, part of the way: stopped, and active. It must never change.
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
    inputs: [source]
  collect: {uses: "sample_tasks:collect", inputs: [totals], worker: b}
  text: {uses: encode, with: {format: csv}, inputs: [source]}
  pack: {uses: compress, inputs: [text]}
  unpack: {uses: decompress, inputs: [pack], worker: b}
  sum: {uses: checksum, inputs: [unpack], worker: b}
  echo: {uses: exec, with: {command: [cat], segment: 1kB, cut_at: lines}, parallelism: 2, inputs: [text]}
  parse: {uses: decode, with: {format: csv, sample: 10}, inputs: [echo]}
  double: {uses: map, with: {function: "sample_tasks:double"}, inputs: [parse]}
  overall:
    uses: aggregate
    with: {by: [host], values: {n: count(), bytes: sum(bytes)}}
    parallelism: 2
    inputs: [double]
  recollect: {uses: "sample_tasks:collect", inputs: [overall], worker: b}

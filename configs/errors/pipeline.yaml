# Errors for each service and minute, from the logs of three sites.
# Nothing pins the filters, so the scheduler keeps them on the near side of any slow link.
#   OUT=/tmp streamgrid run pipeline.yaml
name: errors
tasks:
  east: {uses: file.read, with: {path: "${LOGS:-.}/east.jsonl", format: jsonl}, worker: east}
  west: {uses: file.read, with: {path: "${LOGS:-.}/west.jsonl", format: jsonl}, worker: west}
  north: {uses: file.read, with: {path: "${LOGS:-.}/north.jsonl", format: jsonl}, worker: north}

  east-errors: &errors {uses: filter, with: {where: level == "error"}, inputs: [east]}
  west-errors: {<<: *errors, inputs: [west]}
  north-errors: {<<: *errors, inputs: [north]}

  count:
    uses: aggregate
    inputs: [east-errors, west-errors, north-errors]
    with:
      by: service
      values: {errors: count(), slowest_ms: max(ms)}
      window: {size: 1min, time_field: ts, lateness: 10s}
  write:
    uses: file.write
    with: {path: "${OUT:-.}/errors.csv", format: csv, if_exists: replace}
    inputs: [count]
    worker: hub

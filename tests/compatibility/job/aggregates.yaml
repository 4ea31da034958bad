# Stored samples hold this job part of the way, so it must never change.
name: aggregates
scheduler: static
tasks:
  source: {uses: "sample_tasks:source", worker: a}
  doubled:
    uses: map
    with: {function: "sample_tasks:double"}
    parallelism: ${MANY:-2}
    inputs: [source]
  combined:
    uses: aggregate
    with: {by: [host], values: {n: count(), bytes: sum(bytes)}}
    parallelism: ${MANY:-2}
    inputs: [doubled]
  overall:
    uses: aggregate
    with: &all {by: [host], values: {n: count(), bytes: sum(bytes), largest: max(bytes)}}
    parallelism: ${MANY:-2}
    inputs: [source]
  sliding:
    uses: aggregate
    with: {<<: *all, window: {size: 400s, slide: 200s, time_field: time, lateness: 1s}}
    parallelism: ${MANY:-2}
    inputs: [source]
  sessions:
    uses: aggregate
    with: {<<: *all, window: {gap: 10s, time_field: time, lateness: 1s}}
    parallelism: ${MANY:-2}
    inputs: [source]
  alone: {uses: aggregate, with: *all, parallelism: "${ONE:-1}", inputs: [source]}
  brief:
    uses: aggregate
    with: {<<: *all, window: {gap: 5s, time_field: time, lateness: 30s}}
    parallelism: ${ONE:-1}
    inputs: [source]
  of_combined: {uses: "sample_tasks:collect", inputs: [combined]}
  of_overall: {uses: "sample_tasks:collect", inputs: [overall]}
  of_sliding: {uses: "sample_tasks:collect", inputs: [sliding]}
  of_sessions: {uses: "sample_tasks:collect", inputs: [sessions]}
  of_alone: {uses: "sample_tasks:collect", inputs: [alone]}
  of_brief: {uses: "sample_tasks:collect", inputs: [brief]}

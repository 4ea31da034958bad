# The stored samples from 0.2 on hold this job, stopped part of the way. It must never change.
name: keyed
scheduler: static
tasks:
  source: {uses: "sample_tasks:source", worker: a}
  remember: {uses: "keyed_tasks:remember", inputs: [source], worker: a}
  feed: {uses: "keyed_tasks:feed", worker: a, max_lag: 1s}
  show: {uses: "keyed_tasks:crawl", inputs: [{from: feed, live: true}], worker: b}
  record: {uses: "keyed_tasks:crawl", inputs: [{from: feed, live: false}], worker: b}

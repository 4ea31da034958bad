# Run it on this machine:  streamgrid run pipeline.yaml
# To submit it to a cluster, make the paths absolute and name your own workers.
name: starter
tasks:
  read:
    uses: file.read
    with: {path: "${SOURCE:-input.txt}"}
    worker: site-a
  count:
    uses: my_tasks:count_lines
    inputs: [read]
    labels: {role: relay}     # runs on any worker with this label, and may move between them
  write:
    uses: file.write
    with: {path: output.txt, if_exists: replace}
    inputs: [count]
    worker: site-b

name: demo
tasks:
  read:
    uses: file.read
    with: {path: "${SOURCE}"}
    worker: site-a
  relay:
    uses: relay
    inputs: [read]
    labels: {role: relay}
  write:
    uses: file.write
    with: {path: "${COPY}"}
    inputs: [{from: relay, via: {role: relay}}]
    worker: site-b

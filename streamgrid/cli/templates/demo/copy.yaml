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
    inputs: [relay]
    worker: site-b

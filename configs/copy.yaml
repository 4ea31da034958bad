# The paper's program: a file crosses from one site to another through a relay that may move.
#   SOURCE=/path/to/file COPY=/path/to/copy streamgrid run copy.yaml --network paper-network.yaml
name: copy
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

# For copy.yaml: the six links from site-a to the relays each replay a different recorded trace.
#   TRACES=/path/to/folder/of/traces
workers:
  r1: {role: relay}
  r2: {role: relay}
  r3: {role: relay}
  r4: {role: relay}
  r5: {role: relay}
  r6: {role: relay}
seed: ${SEED:-1}
links:
  - rate: ${OTHER_LINKS:-100Mbit/s}
  - {from: site-a, to: [r1, r2, r3, r4, r5, r6], traces: "${TRACES}/*.csv"}

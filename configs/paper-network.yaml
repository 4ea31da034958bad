# The network of the paper's experiment, for copy.yaml. Each site holds the link to one relay,
# picked at random, at 512 KB/s for 60 to 119 s, then picks again. The paper does not give the
# speed of a free link; 100 Mbit/s is assumed.
seed: ${SEED:-1}
workers:
  r1: {role: relay}
  r2: {role: relay}
  r3: {role: relay}
  r4: {role: relay}
  r5: {role: relay}
  r6: {role: relay}
links:
  - rate: 100Mbit/s
throttlers:
  - {worker: site-a, peers: &relays [r1, r2, r3, r4, r5, r6], rate: 512KB/s, hold: [60s, 119s]}
  - {worker: site-b, peers: *relays, rate: 512KB/s, hold: [60s, 119s]}

# site-a keeps slowing its link to one relay after another, so the task keeps moving. No link to
# site-b is fast enough alone, so the stream there takes several paths.
workers:
  site-a: {}
  site-b: {}
  relay-1: {role: relay}
  relay-2: {role: relay}
  relay-3: {role: relay}
links:
  - {rate: 40Mbit/s, delay: 5ms}
  - {between: [site-a, relay-2], rate: 30Mbit/s}
  - {between: [site-a, relay-3], rate: 20Mbit/s}
  - {between: [site-b, "*"], rate: 15Mbit/s}
throttlers:
  - {worker: site-a, peers: [relay-1, relay-2, relay-3], hold: [12s, 24s]}
seed: 9    # which first meets relay-1, the fastest, after a quarter of a minute

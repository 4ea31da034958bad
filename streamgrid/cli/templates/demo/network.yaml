workers:
  relay-1: {role: relay}
  relay-2: {role: relay}
  relay-3: {role: relay}
links:
  # The task starts on relay-1, which has the fastest link from site-a.
  - {rate: 200Mbit/s, delay: 5ms}
  - {between: [site-a, relay-1], rate: 100Mbit/s}
  - {between: [site-a, relay-2], rate: 60Mbit/s}
  - {between: [site-a, relay-3], rate: 10Mbit/s}
  # That link slows, so the task has to move.
  - {between: [site-a, relay-1], at: 4s, rate: 512KB/s}
  # Then every link to site-b slows, so no move can help, and only several paths can.
  - {between: [site-b, "*"], at: 9s, rate: 20Mbit/s}

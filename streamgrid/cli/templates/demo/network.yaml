# The relay starts on relay-1, which has the faster link. Then that link slows.
links:
  - {rate: 100Mbit/s, delay: 5ms}
  - {between: [site-a, relay-2], rate: 60Mbit/s}
  - {between: [site-a, relay-1], at: 5s, rate: 512KB/s}

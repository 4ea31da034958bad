# relay-1 has the faster link, so the relay starts there. Then that link slows.
links:
  - {rate: 100Mbit/s, delay: 5ms}
  - {between: [site-a, relay-2], rate: 60Mbit/s}
  - {between: [site-a, relay-1], at: 8s, rate: 512KB/s}

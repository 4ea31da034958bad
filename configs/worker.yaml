# streamgrid worker --config worker.yaml
# Flags override these. Relative paths start at this file's folder.

name: relay-1
labels: {role: relay}
# allow: [relay, "file.*"]    # the only task types that it runs; by default all
# roots: [/srv/backups]       # built-in tasks touch no file outside these, and no code runs
coordinator: 127.0.0.1:7410
# token_file: token           # or set STREAMGRID_TOKEN
# state_dir: /var/lib/streamgrid/worker

# listen: 0.0.0.0:7411                # its one inbound port; by default any free one
# advertise: relay-1.example:7411     # where others reach that port, if not there; may be a list
no_listen: false                      # true: open no port, and only dial out
# metrics: 127.0.0.1:7431             # serve /metrics and /health there; off by default

# The network devices to use together; by default the system's routing chooses one.
# See docs/concepts/uplinks.md.
# uplinks:
#   - eth0
#   - device: wwan0
#     backup: true                    # use it only while no other path works
#     max_rate: 20Mbit/s              # caps this uplink, in each direction
#     monthly_budget: 50GB            # caps it, and keeps it for what the others cannot carry
#     advertise: lte.example:7411     # where others reach the port by this uplink

# secrets_dir: /etc/streamgrid/secrets    # a file for each {secret: NAME}
# max_rate: 50Mbit/s                      # caps its traffic, in each direction
# monthly_budget: 1TB                     # caps its traffic, sent plus received

# The most data that one stream may have in flight. A stream uses the lesser setting of its two
# workers. On a fast, long link, raise it past twice the rate times the round trip.
max_window: 32MiB
connect_timeout: 30s          # a move to this worker is given up if it takes longer to connect
drain_timeout: 60s            # after SIGTERM, how long it waits for its tasks to move away

# streamgrid coordinator --config coordinator.yaml
# Flags override these. Every value that is not commented out is the default.

listen: 127.0.0.1:7410        # 0.0.0.0:7410 lets other machines join
# token_file: token           # without a token, it makes one and keeps it in state_dir
# state_dir: /var/lib/streamgrid/coordinator
# metrics: 127.0.0.1:7430     # serve /metrics and /health there; off by default
revoked: []                   # the ids of worker tokens that may no longer join

heartbeat: 1s
worker_timeout: 6s            # a worker that is silent for this long is down
safe_point_timeout: 10s       # how long a move, or a checkpoint's other inputs, wait for a task
scheduler_timeout: 10s        # your own scheduler fails its job if one answer takes longer
keep_jobs: 1000               # how many ended jobs are remembered

forecaster: battery           # or mean, similarity, or module:Class
probes:                       # each job's budget; see docs/concepts/measurements.md
  share: 1%                   # what it earns, out of each byte that its sources send
  unsteady_share: 8%          # the most that it earns on unsteady links
  reserve: 32MB               # what it starts with, kept for probes that a decision waits for
  interval: 20s               # the least time between routine probes of one steady link

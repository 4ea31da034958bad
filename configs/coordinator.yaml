# streamgrid coordinator --config coordinator.yaml
# Flags override these. Apart from the two paths, every value here is the default.

listen: 127.0.0.1:7410        # 0.0.0.0:7410 lets other machines join
# token_file: token           # without a token, it makes one and keeps it in state_dir
# state_dir: /var/lib/streamgrid/coordinator

heartbeat: 1s
worker_timeout: 10s           # a worker that is silent for this long is lost
safe_point_timeout: 10s       # a move is aborted if its task takes longer to reach a safe point
scheduler_timeout: 10s        # your own scheduler fails its job if one answer takes longer
probe_interval: 20s           # how often a link that a scheduler watches is measured
keep_jobs: 1000               # how many ended jobs are remembered

# From the nginx logs of three sites to a row for each site and minute in PostgreSQL, and to a
# Parquet archive. docs/guides/analytics.md explains it.
#   DATABASE=postgresql://loader@localhost/logs ARCHIVE=/srv/archive streamgrid submit nginx.yaml
name: nginx
tasks:
  east-log: &log
    uses: file.read
    with: {path: "${EAST_LOG:-/var/log/nginx/timed.log}", format: lines, follow: true}
    worker: east
  east-parse: &parse
    uses: parse
    with: {format: combined, extra: [seconds]}
    on_error: skip
    rejects: "${REJECTS:-/var/tmp}/east.rejects"    # these lines have addresses, so they stay here
    inputs: [east-log]
    worker: east
  east:
    uses: map
    with: {set: {site: "'east'", client: mask_ip(client)}, drop: [user]}
    inputs: [east-parse]
    worker: east

  west-log:
    <<: *log
    with: {path: "${WEST_LOG:-/var/log/nginx/timed.log}", format: lines, follow: true}
    worker: west
  west-parse: {<<: *parse, rejects: "${REJECTS:-/var/tmp}/west.rejects", inputs: [west-log], worker: west}
  west:
    uses: map
    with: {set: {site: "'west'", client: mask_ip(client)}, drop: [user]}
    inputs: [west-parse]
    worker: west

  north-log:
    <<: *log
    with: {path: "${NORTH_LOG:-/var/log/nginx/timed.log}", format: lines, follow: true}
    worker: north
  north-parse: {<<: *parse, rejects: "${REJECTS:-/var/tmp}/north.rejects", inputs: [north-log], worker: north}
  north:
    uses: map
    with: {set: {site: "'north'", client: mask_ip(client)}, drop: [user]}
    inputs: [north-parse]
    worker: north

  requests: {uses: relay, inputs: [east, west, north], worker: office}
  minutes:
    uses: sql
    with:
      window: {size: 1min, time_field: time, lateness: 10s, idle_timeout: 30s}
      types: {seconds: float}
      query: |
        SELECT site, count(*) AS requests, count(*) FILTER (status >= 500) AS errors,
               quantile_cont(seconds, 0.95) AS p95
        FROM requests GROUP BY site
    rejects: "${ARCHIVE}/late"
    inputs: [requests]
    worker: office
  table:
    uses: sql.write
    with: {url: "${DATABASE}", password: {secret: DB_PASSWORD}, table: minutes}
    inputs: [minutes]
    worker: office
  archive:
    uses: file.write
    with:
      path: "${ARCHIVE}/{period:%Y-%m-%d}/{period:%H}-{seq}.parquet"
      format: parquet
      types: {seconds: float}
      roll: {period: 1h, time_field: time}
    inputs: [requests]
    worker: office

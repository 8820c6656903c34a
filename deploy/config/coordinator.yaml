# The coordinator's settings, read when it starts. `rowferry coordinator --help` lists them all.
connections: coordinator-connections.yaml
log_format: journald

# For agents on other hosts:
#listen: 0.0.0.0:7420
#advertise: hub.example.com:7420

# For the console, and for /metrics and /healthz, which need no token:
#http: 127.0.0.1:7421

# Past one machine; see scaling.md:
#state: postgres://rowferry:${credential:state-password}@db.example.com/rowferry
#work: s3://BUCKET/PREFIX

# Keep this below the unit's TimeoutStopSec.
#drain: 60s

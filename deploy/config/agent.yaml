# The agent's settings, read when it starts. `rowferry agent --help` lists them all.
connections: agent-connections.yaml
log_format: journald

#spool_limit: 1GiB

# Keep this below the unit's TimeoutStopSec.
#drain: 60s

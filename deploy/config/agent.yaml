# The agent's settings, read when it starts. `rowferry agent --help` lists them all.
connections: agent-connections.yaml
log_format: journald

#spool_limit: 1GiB

# For a metered or a shared line.
#keep_alive: 5m
#rate: 20kB/s

# Keep this below the unit's TimeoutStopSec.
#drain: 60s

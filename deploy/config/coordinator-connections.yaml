# What the agent `local` may reach. After a change: systemctl reload rowferry-coordinator
# Every user can read this file, so give passwords as credentials.

#warehouse:
#  url: postgres://loader:${credential:warehouse}@localhost/warehouse
#  writable: true

#lake:
#  url: /srv/rowferry
#  writable: true

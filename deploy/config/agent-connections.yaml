# What this agent may reach. After a change: systemctl reload rowferry-agent
# Every user can read this file, so give passwords as credentials.

#shop:
#  url: postgres://reader:${credential:shop}@localhost/shop
#  allow: [public.*]

#exports:
#  url: /srv/exports

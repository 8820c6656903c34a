shop:
  url: sqlite://shop.db
  allow: [customer]

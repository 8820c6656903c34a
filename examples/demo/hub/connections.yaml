warehouse:
  url: sqlite://warehouse.db
  writable: true
lake:
  url: lake
  writable: true

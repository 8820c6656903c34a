exports:
  url: day-${DAY}
warehouse:
  url: sqlite://warehouse.db
  writable: true

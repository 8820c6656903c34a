name: job
steps:
- transfer: read
  agent: ship
  from: shop
  table: t
  cursor: id
  output: { add: { serial: bigint } }
  script: X.serial = (X.serial or 100) + 1; O.serial = X.serial
- { load: early, to: lite, type: insert }
- { load: late, to: lite, type: insert }
- { load: avro, to: files, file: t.avro, type: insert }
- { load: parquet, to: files, file: t.parquet, type: insert }
version: 1

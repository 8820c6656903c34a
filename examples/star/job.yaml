# A star schema from daily exports. To play three days, run this in a copy of the folder:
#
#   for day in 1 2 3; do DAY=$day rowferry run job.yaml; done
name: star
steps:
  - transfer: customers
    from: exports
    files: customers.csv

  - load: dim_customer
    to: warehouse
    type: scd
    key: [customer_id]
    columns: { customer_id: id, exported: null }
    scd:
      surrogate_key: customer_sk
      version: version
      effective: exported
      overwrite: [name] # a corrected spelling starts no version; a move to another city does
      previous: { tier: previous_tier }
      close_missing: true

  # Read back, so that each sale gets the version that was valid on its day.
  - transfer: dimension
    from: warehouse
    table: dim_customer
    after: [dim_customer]

  - transfer: sales
    from: exports
    files: sales.csv

  - map: facts
    sql: |
      select s.id as sale_id, d.customer_sk, s.day, s.amount
      from sales s
      left join dimension d
        on d.customer_id = s.customer_id
       and s.day >= d.valid_from
       and (d.valid_to is null or s.day < d.valid_to)

  - load: fact_sale
    to: warehouse
    type: upsert
    key: [sale_id]

name: revenue
description: Revenue by city and month, from one site's database and another's exports
steps:
  - transfer: customers
    agent: north
    from: shop
    table: customer
    columns: [id, name, city]

  - transfer: orders
    agent: south
    from: exports
    files: orders.csv
    where: status = 'paid'

  - map: revenue
    sql: |
      select c.city, cast(date_trunc('month', o.day) as date) as month,
             count(*) as orders, sum(o.amount) as amount
      from orders o join customers c on c.id = o.customer_id
      group by 1, 2
      order by 1, 2

  - load: revenue_table
    to: warehouse
    table: revenue
    type: replace
    key: [city, month]

  - load: revenue_file
    to: lake
    file: revenue.avro
    type: replace

DROP TABLE IF EXISTS customer;
CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT NOT NULL, phone TEXT);

WITH RECURSIVE
    number (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM number WHERE n < 1000),
    city (place, name) AS (VALUES (0, 'Tromsø'), (1, 'Kraków'), (2, 'São Paulo'), (3, 'Nairobi'), (4, 'Ōsaka'))
INSERT INTO customer
SELECT n, 'Customer ' || n, city.name, printf('555-%04d', n) FROM number JOIN city ON place = n % 5;

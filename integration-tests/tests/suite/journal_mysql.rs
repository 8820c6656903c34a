//! A journal through the ordinary life of a MySQL or MariaDB database.

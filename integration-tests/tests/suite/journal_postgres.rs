//! A journal through the ordinary life of a PostgreSQL database.

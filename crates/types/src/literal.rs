//! PostgreSQL's text for arrays, ranges, records and money.

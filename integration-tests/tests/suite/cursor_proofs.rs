//! A cursor proves its source, and finds rows that commit late.

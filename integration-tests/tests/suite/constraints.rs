//! Loads into targets that have keys, cascades and other constraints.

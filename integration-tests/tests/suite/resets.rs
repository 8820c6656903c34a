//! Stored stops, and the commands that end them.

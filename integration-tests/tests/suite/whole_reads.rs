//! A read gives all the rows and columns of one committed state, or fails.

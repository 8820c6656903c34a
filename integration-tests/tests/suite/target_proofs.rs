//! A load proves that its target is the one that it wrote before.

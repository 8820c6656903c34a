//! Where files lie: folders, shares and buckets, as sources and as targets.

mod transient;

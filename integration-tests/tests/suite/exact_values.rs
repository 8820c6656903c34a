//! Values that a database's settings or types could change on the way.

//! Runs the conformance suites for the built-in connectors. They share one binary, which saves linking six.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a fixture fails by panicking")]

mod databases;
mod files;

/// The servers of the integration tests, and the clients that reach them without rowferry.
#[allow(dead_code, reason = "the integration tests use more of them")]
#[allow(clippy::panic, reason = "a fixture fails by panicking")]
#[path = "../../../../integration-tests/tests/suite/lab"]
mod lab {
    pub(crate) mod bucket;
    pub(crate) mod mysql;
    pub(crate) mod postgres;
    pub(crate) mod psql;

    use rowferry_conformance::server::{self, eventually};
}

mod postgres {
    type Postgres = crate::databases::Sql<crate::lab::postgres::Database>;

    rowferry_conformance::source_suite!(Postgres);
    rowferry_conformance::sink_suite!(Postgres);
    rowferry_conformance::keyed_sink_suite!(Postgres);
    rowferry_conformance::change_log_suite!(Postgres);
}

mod mysql {
    type Mysql = crate::databases::Sql<crate::lab::mysql::Mysql>;

    rowferry_conformance::source_suite!(Mysql);
    rowferry_conformance::sink_suite!(Mysql);
    rowferry_conformance::keyed_sink_suite!(Mysql);
    rowferry_conformance::change_log_suite!(Mysql);
}

mod sqlite {
    type Sqlite = crate::databases::Sql<crate::databases::SqliteFile>;

    rowferry_conformance::source_suite!(Sqlite);
    rowferry_conformance::sink_suite!(Sqlite);
    rowferry_conformance::keyed_sink_suite!(Sqlite);
}

mod folder {
    use crate::files::FolderFixture;

    rowferry_conformance::source_suite!(FolderFixture);
    rowferry_conformance::sink_suite!(FolderFixture);
    rowferry_conformance::keyed_sink_suite!(FolderFixture);
    rowferry_conformance::store_suite!(FolderFixture);
}

mod bucket {
    use crate::files::BucketFixture;

    rowferry_conformance::source_suite!(BucketFixture);
    rowferry_conformance::sink_suite!(BucketFixture);
    rowferry_conformance::keyed_sink_suite!(BucketFixture);
    rowferry_conformance::store_suite!(BucketFixture);
}

/// A program has one output and no names, so the cases about names do not apply.
mod program {
    use crate::files::ProgramFixture;

    rowferry_conformance::cases!(
        source,
        ProgramFixture,
        [
            every_row_arrives_once,
            awkward_values_and_null_arrive_unchanged,
            an_empty_table_keeps_its_columns,
            a_chosen_column_arrives,
        ]
    );
}

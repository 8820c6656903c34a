//! The registry: every connector, each behind the Cargo feature of its name.

pub mod stores;

use rowferry_connector::Registry;

/// Lists each connector if its feature is on, and else only the feature's name, so that errors can name it.
///
/// A line for a connector that ordinary builds lack starts with its own `#[cfg(feature = ..)]`. Their errors then do
/// not mention it.
macro_rules! registry {
    ($($(#[$condition:meta])? $feature:literal => $connector:expr,)+) => {
        Registry::new(&[$(
            $(#[$condition])?
            #[cfg(feature = $feature)]
            ($feature, Some(&$connector)),
            $(#[$condition])?
            #[cfg(not(feature = $feature))]
            ($feature, None),
        )+])
    };
}

/// The connectors of this build, in the order in which they are asked for an address.
pub const REGISTRY: Registry = registry! {
    "postgres" => postgres::PostgresConnector,
    "mysql" => mysql::MysqlConnector,
    "sqlite" => sqlite::SqliteConnector,
    "folder" => folder::FolderConnector,
    "bucket" => bucket::BucketConnector,
    "program" => program::ProgramConnector,
    "ballista" => ballista::BallistaConnector,
    #[cfg(feature = "example")] "example" => example::ExampleConnector,
};

#[cfg(test)]
mod tests {
    use std::path::Path;

    use rowferry_connector::Connections;
    use rowferry_core::{Code, Result};

    use super::*;

    fn read(text: &str) -> Result<Connections> {
        read_with(text, REGISTRY)
    }

    fn read_with(text: &str, registry: Registry) -> Result<Connections> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Connections::read(file.path(), registry)
    }

    #[test]
    fn no_mistake_in_the_file_shows_a_password() {
        for text in [
            "a:\n  url: postgres://me:hunter2@h/d\n  writeable: true",
            "a: postgres://me:hunter2@h/d",
            "a:\n  url: postgres:/me:hunter2@h/d",
            "a:\n  url: oracle://me:hunter2@h/d",
            "a:\n  url: host=h password=hunter2",
            "a:\n  url: \"postgres://me:hunter2@h/d\n",
            "a:\n  url:postgres://me:hunter2@h/d\n  writable: true",
            "a: { url: x, writable: 'postgres://me:hunter2@h/d' }",
        ] {
            let fault = read(text).and_then(|connections| connections.get("a")).err().unwrap();
            assert!(
                fault.code == Code::BadConfig && !fault.to_string().contains("hunter2"),
                "{text}: {fault}"
            );
        }
    }

    #[test]
    fn a_build_without_a_connector_names_its_feature() {
        const LACKING: Registry = Registry::new(&[("postgres", None), ("folder", None), ("program", None)]);
        for (text, feature) in [
            ("a: { url: 'postgres://me@h/d' }", "rowferry-connectors/postgres"),
            ("a: { url: files }", "rowferry-connectors/folder"),
            ("a: { command: [date] }", "rowferry-connectors/program"),
        ] {
            let message = read_with(text, LACKING).unwrap().get("a").err().unwrap().to_string();
            assert!(message.contains("built without") && message.contains(feature), "{message}");
        }
    }

    #[test]
    fn an_empty_allow_list_permits_nothing() {
        for text in ["a:\n  url: x\n  allow: []", "a:\n  url: x\n  allow:\n"] {
            assert!(
                read(text).and_then(|all| all.get("a")?.settings.check_file(Path::new("t"))).is_err(),
                "{text}"
            );
        }
    }
}

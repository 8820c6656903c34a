//! A cursor proves its source, and finds rows that commit late.

mod history;
mod late_commits;
pub(crate) mod sessions;
mod shapes;

use crate::lab::{Database, Lab, Mysql, PASSWORD};

/// Makes a user who may only read this database's tables, and returns its URL.
pub(crate) fn postgres_reader(database: &Database) -> String {
    let user = format!("reader_{}", database.name);
    database.sql(&format!(
        "CREATE USER {user} PASSWORD '{PASSWORD}'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {user};
        ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {user}"
    ));
    database.url().replace("owner:", &format!("{user}:"))
}

/// The same for MySQL, with these rights.
pub(crate) fn mysql_user(database: &Mysql, grant: &str) -> String {
    let user = format!("reader_{}", database.name);
    database.sql(&format!("CREATE USER {user} IDENTIFIED BY '{PASSWORD}'; GRANT {grant} TO {user}"));
    database.url().replace("owner:", &format!("{user}:"))
}

fn mysql_reader(database: &Mysql) -> String {
    mysql_user(database, &format!("SELECT ON {}.*", database.name))
}

/// Declares the connection `site`.
pub(crate) fn connect(lab: &Lab, url: &str) {
    lab.declare(&format!("site: {{ url: '{url}', allow_sql: true }}"));
}

/// The values of a column of a target's table, sorted.
pub(crate) fn loaded(lab: &Lab, table: &str, column: &str) -> String {
    lab.target.sql(&format!("SELECT string_agg({column}::text, ' ' ORDER BY {column}) FROM {table}"))
}

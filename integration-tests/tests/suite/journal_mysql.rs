//! A journal through the ordinary life of a MySQL or MariaDB database.
//!
//! A statement that is logged in place of its rows makes every journal on its server read its tables again, so the
//! tests that log one have servers of their own.

mod cascades;
mod history;
mod sessions;
mod statements;
mod values;

use crate::lab::{Lab, Mysql, PASSWORD, Ran};

/// A job that copies tables to PostgreSQL. Its user has only the grants that the manual asks for.
struct Replica {
    lab: Lab,
    source: Mysql,
    user: String,
    job: String,
    tables: Vec<String>,
}

impl Mysql {
    fn is_mariadb(&self) -> bool {
        self.sql("SELECT version()").contains("MariaDB")
    }
}

impl Replica {
    /// Follows the tables, whose first column must be `id`. The user can see no other table.
    fn new(source: &Mysql, tables: &[&str]) -> Self {
        let source = Mysql { name: source.name.clone(), port: source.port };
        let user = format!("{}_reader", source.name);
        let mut grants = vec![
            format!("CREATE USER {user} IDENTIFIED BY '{PASSWORD}'"),
            format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"),
        ];
        grants.extend(tables.iter().map(|table| format!("GRANT SELECT ON `{table}` TO {user}")));
        if !source.is_mariadb() {
            grants.push(format!("GRANT LOCK TABLES ON *.* TO {user}"));
        }
        source.sql(&grants.join(";\n"));
        let lab = Lab::new();
        lab.declare(&format!("my: {{ url: '{}', journal: true }}", source.url().replace("owner", &user)));
        let job = format!(
            "- {{ transfer: read, from: my, tables: [{}], mode: journal }}\n- {{ load: copy, to: target, type: apply }}",
            tables.join(", ")
        );
        Self { lab, source, user, job, tables: tables.iter().map(|table| (*table).into()).collect() }
    }

    /// The same, after the first run.
    #[track_caller]
    fn started(source: &Mysql, tables: &[&str]) -> Self {
        let replica = Self::new(source, tables);
        replica.catches_up();
        replica
    }

    fn run(&self) -> Ran {
        self.lab.run(&self.job)
    }

    fn for_each_table(&self, statement: impl Fn(&str) -> String) -> String {
        self.tables.iter().map(|table| statement(table) + ";\n").collect()
    }

    #[track_caller]
    fn assert_equal(&self) {
        let select =
            self.for_each_table(|table| format!("SELECT '{table}', t.* FROM \"{table}\" t ORDER BY id"));
        assert_eq!(self.lab.target.sql(&select), self.source.sql(&select));
    }

    #[track_caller]
    fn catches_up(&self) {
        self.run().succeeded();
        self.assert_equal();
    }

    /// Catches up, and returns the tables that were loaded anew, with spaces between them.
    /// A row that only the target has shows which those are.
    #[track_caller]
    fn reloaded(&self) -> String {
        let target = &self.lab.target;
        target.sql(&self.for_each_table(|table| format!("INSERT INTO \"{table}\" (id) VALUES (-1)")));
        self.run().succeeded();
        let reloaded = target.sql(&self.for_each_table(|table| {
            format!("SELECT '{table}' WHERE NOT EXISTS (SELECT FROM \"{table}\" WHERE id = -1)")
        }));
        target.sql(&self.for_each_table(|table| format!("DELETE FROM \"{table}\" WHERE id = -1")));
        self.assert_equal();
        reloaded.replace('\n', " ")
    }

    /// Changes the source first.
    #[track_caller]
    fn reloaded_after(&self, sql: &str) -> String {
        self.source.sql(sql);
        self.reloaded()
    }

    /// The run fails with these words, and following its advice makes the target right.
    #[track_caller]
    fn stops_until_reset(&self, words: &[&str]) {
        self.run().failed(1, words).failed(1, &["reset"]);
        self.lab.cli(&["reset", "job.yaml"]).succeeded();
        self.catches_up();
    }
}

/// Makes tables with two rows each.
fn create_tables(source: &Mysql, tables: &[&str]) {
    let create = |table: &&str| {
        format!(
            "CREATE TABLE `{table}` (id int PRIMARY KEY, n int); INSERT INTO `{table}` VALUES (1, 10), (2, 20);"
        )
    };
    source.sql(&tables.iter().map(create).collect::<String>());
}

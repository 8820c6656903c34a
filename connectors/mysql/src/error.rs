//! Turns the driver's errors into faults, which are rowferry's errors with a code and a hint. Most functions are meant
//! for `map_err`, and are named for the occasion.
//!
//! The server's messages often quote values, which must not reach a log. So a message is passed on only if its error
//! number is known to hold none.

use mysql_async::{DriverError, Error, ServerError};
use rowferry_core::terms::CORRECT_THE_DATA;
use rowferry_core::{Code, Fault, Result, Violation, fault, hide_values, root_cause};
use rowferry_sql_load::TargetColumn;

/// Converts an error from logging in.
pub(crate) fn connecting(error: Error) -> Fault {
    match &error {
        Error::Server(server) => from_server(server, &[], 0),
        Error::Driver(DriverError::NoClientSslFlagFromServer) => {
            fault!(AuthFailed, "the server does not offer TLS")
                .with_hint("turn it on there, or lower the URL's `sslmode`")
        }
        // The driver wraps the TLS library's error in several ways, so only its text shows what it is.
        _ if error.to_string().contains("certificate") => {
            fault!(AuthFailed, "the server's certificate was not accepted: {}", root_cause(&error))
                .with_hint("check the URL's host and `sslrootcert`")
        }
        Error::Io(_) => fault!(Unreachable, "cannot reach MySQL: {}", root_cause(&error))
            .with_hint("check that it runs, and the URL's host and port"),
        _ => fault!(AuthFailed, "cannot log in to MySQL: {}", root_cause(&error))
            .with_hint("check the URL, and the user's plugin"),
    }
}

/// Converts an error from any ordinary statement.
pub(crate) fn failed(error: Error) -> Fault {
    // Without columns and earlier rows, the fault names no row.
    inserting(error, &[], 0)
}

/// Converts an error from an INSERT into these columns, and names the row and column if the server does.
/// `rows_before` is the number of rows that earlier statements have inserted.
pub(crate) fn inserting(error: Error, columns: &[TargetColumn], rows_before: u64) -> Fault {
    match error {
        Error::Server(server) => from_server(&server, columns, rows_before),
        Error::Io(_) | Error::Driver(DriverError::ConnectionClosed) => {
            fault!(Unreachable, "lost the connection to MySQL").with_hint("check the server and the network")
        }
        Error::Driver(DriverError::StmtParamsMismatch { .. }) => {
            fault!(BadSql, "the SQL has a `?` or `:name` without a value").with_hint("use ${param.NAME}")
        }
        _ => fault!(Internal, "unexpected answer from MySQL"),
    }
}

/// Converts an error from a COMMIT. Only a deadlock proves that the transaction was rolled back. After anything else
/// the outcome is unknown.
pub(crate) fn committing(error: Error) -> Fault {
    const DEADLOCK: u16 = 1213;
    match error {
        Error::Server(ServerError { code: DEADLOCK, .. }) => failed(error),
        other => failed(other).with_code(Code::CommitUnknown).within("during the commit"),
    }
}

/// Returns `None` in place of an error that says that the object is denied to this user, or that this server does not
/// have it. It is for statements that rowferry can do without.
pub(crate) fn if_permitted<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Ok(answer) => Ok(Some(answer)),
        Err(fault) if matches!(fault.code, Code::Denied | Code::NotFound | Code::BadSql) => Ok(None),
        Err(fault) => Err(fault),
    }
}

/// Builds the fault for one of the server's error numbers. A load passes its warnings here too, since a warning is how
/// the server says that it has changed a value. `columns` and `rows_before` are as for [`inserting`].
///
/// Where the number does not tell enough, the server's text is searched, since it offers nothing else.
pub(crate) fn from_server(error: &ServerError, columns: &[TargetColumn], rows_before: u64) -> Fault {
    let ServerError { code, message, state } = error;
    let bad_value = |cause: &str| locate_bad_value(cause, message, columns, rows_before);
    match code {
        // The login was denied, the password has expired, or the server demands TLS.
        1045 | 1698 | 1862 | 3159 => fault!(AuthFailed, "{message}")
            .with_hint("check the user, password and `sslmode` in the connection's URL"),
        // The database does not exist.
        1049 => fault!(NotFound, "{message}").with_hint("create it, or correct the connection's URL"),
        // The table does not exist.
        1146 => fault!(NotFound, "{message}").with_hint("check the name and its case"),
        // A privilege is missing.
        1044 | 1142 | 1143 | 1227 | 1370 => {
            fault!(Denied, "{message}").with_hint("grant it to the connection's user")
        }
        // The server or the transaction is read-only.
        1290 | 1792 | 1836 => {
            fault!(Denied, "{message}").with_hint("a query may only read, and a target must not be a replica")
        }
        // A lock wait timed out, there was a deadlock, or a row or table has changed since the snapshot.
        1205 | 1213 | 1020 | 1412 => {
            fault!(Conflict, "{message}").with_hint("try again when the other session is done")
        }
        // The server has too many connections or is shutting down, or it has ended this session.
        1040 | 1053 | 1203 | 1317 | 1927 | 4031 => {
            fault!(Unreachable, "MySQL says: {message}").with_hint("check the server")
        }
        // The statement ran out of time.
        1969 | 3024 => {
            fault!(Timeout, "{message}").with_hint("raise the time limit for the connection's user")
        }
        1105 | 1153 | 1301 if message.contains("max_allowed_packet") => {
            fault!(LimitExceeded, "a row is larger than the server's `max_allowed_packet`")
                .with_hint("raise that")
        }
        // A unique key is violated. The message quotes the value before it names the key.
        1062 | 1586 => {
            let key = message.rsplit_once(" for key ").map_or("", |(_, key)| key);
            bad_value(&format!("the value is taken in the unique key {key}")).violating(Violation::UniqueKey)
        }
        // A NOT NULL, a foreign key or a CHECK is violated. These messages quote no values.
        1048 | 1364 | 1451 | 1452 | 1216 | 1217 | 3819 | 4025 => bad_value(message),
        1264 | 1690 => bad_value("the value is out of the type's range"),
        1265 | 1406 => bad_value("the value is longer or finer than the type keeps"),
        // A SIGNAL was raised, whose text may quote the row.
        1644 | 1643 => bad_value("a trigger or function refused the row"),
        1300 | 1366 | 1977 | 3988 => bad_value("the column's type or character set cannot hold the value"),
        // These SQLSTATE classes are for bad data and for violated constraints. A warning has no SQLSTATE.
        _ if state.starts_with("22") || state.starts_with("23") || state.is_empty() => {
            bad_value(&format!("the value does not fit its column (error {code})"))
        }
        // These are for wrong syntax, an unsupported feature, and a subquery with too many rows or columns.
        _ if state.starts_with("42") || state.starts_with("0A") || state.starts_with("21") => {
            fault!(BadSql, "MySQL says: {message}").with_hint("correct the step")
        }
        _ => fault!(Storage, "MySQL says: {} (error {code})", hide_values(message))
            .with_hint("check the server's log"),
    }
}

/// Builds the fault for a value that the server refused. If its message ends like `for column 'a' at row 3`, the fault
/// names that column and row.
fn locate_bad_value(cause: &str, message: &str, columns: &[TargetColumn], rows_before: u64) -> Fault {
    if let Some((start, row)) = message.rsplit_once(" at row ")
        && let Ok(row) = row.parse::<u64>()
        && let Some(column) = columns.iter().find(|TargetColumn { name, .. }| {
            start.ends_with(&format!("'{name}'")) || start.ends_with(&format!("`{name}`"))
        })
    {
        let column = column.shown_name();
        return fault!(BadValue, "column `{column}`, row {}: {cause}", rows_before + row)
            .with_hint(CORRECT_THE_DATA)
            .with_other_fix("change the target's column")
            .blaming_row(Some(column), cause);
    }
    fault!(BadValue, "{cause}").with_hint(CORRECT_THE_DATA)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_value_in_a_copy_of_a_column_is_blamed_on_the_users_column() {
        let copy = TargetColumn {
            name: "_rowferry_effective".into(),
            copy_of: Some("changed_at".into()),
            ..TargetColumn::default()
        };
        let message = "Incorrect datetime value: 'x' for column '_rowferry_effective' at row 2".into();
        let fault = from_server(&ServerError { code: 1292, message, state: "22007".into() }, &[copy], 10);
        assert_eq!(
            fault.problem(),
            "column `changed_at`, row 12: the value does not fit its column (error 1292)"
        );
        assert_eq!(fault.bad_value().unwrap().0, "changed_at");
    }
}

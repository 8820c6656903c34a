//! Turns the driver's errors into faults, which are rowferry's errors with a code and a hint. Each function is meant
//! for `map_err`, and is named for the occasion.
//!
//! Only the server's primary message is passed on. Its detail and context quote rows, which must not reach a log.

use std::error::Error as _;

use rowferry_core::terms::{CORRECT_THE_DATA, in_job_or_copy};
use rowferry_core::{Class, Code, Fault, Violation, fault, hide_values};
use rowferry_sql_load::TargetColumn;
use tokio_postgres::Error;
use tokio_postgres::error::{DbError, Severity};

/// Converts an error from logging in.
pub(crate) fn connecting(error: Error) -> Fault {
    if let Some(server) = error.as_db_error() {
        return from_server(server, "");
    }
    // The driver keeps the kind of its own errors private, so only their text tells them apart.
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    if cause.contains("does not support TLS") {
        fault!(AuthFailed, "the server does not offer TLS")
            .with_hint("turn on `ssl` there, or lower the URL's `sslmode`")
    } else if cause.contains("certificate") {
        fault!(AuthFailed, "the server's certificate was not accepted: {cause}")
            .with_hint("check the URL's host and `sslrootcert`")
    } else if cause.contains("password missing") {
        fault!(AuthFailed, "the server asks for a password").with_hint("add one to the connection's URL")
    } else {
        fault!(Unreachable, "cannot reach PostgreSQL: {cause}")
            .with_hint("check that it runs, and the URL's host and port")
    }
}

/// Converts an error from any ordinary statement.
pub(crate) fn failed(error: Error) -> Fault {
    if let Some(server) = error.as_db_error() {
        from_server(server, "")
    } else if error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>()) {
        fault!(Unreachable, "lost the connection to PostgreSQL").with_hint("check the server and the network")
    } else {
        fault!(Internal, "unexpected answer from PostgreSQL: {error}")
    }
}

/// Converts an error from reading a user's table or query. With `row_security` off, the server refuses a read that a
/// policy would affect. That has the SQLSTATE of a missing privilege, and needs other advice.
pub(crate) fn reading(error: Error) -> Fault {
    match error.as_db_error() {
        Some(server) if server.routine() == Some("check_enable_rls") => {
            fault!(Refused, "{}, which may hide rows", server.message()).with_hint(in_job_or_copy(
                "give the connection's user BYPASSRLS, or set `row_security: true` on the \
                 connection to read only the rows that the policy shows",
                "give the user BYPASSRLS, or run a job whose connection has `row_security: true` \
                 to read only the rows that the policy shows",
            ))
        }
        _ => failed(error),
    }
}

/// Converts an error from a COPY into these columns, and names the row and column if the server does.
pub(crate) fn copying(error: Error, columns: &[TargetColumn]) -> Fault {
    match error.as_db_error() {
        Some(server) => from_server(server, &copy_location(server, columns).unwrap_or_default()),
        None => failed(error),
    }
}

/// Returns the start of a message, such as "column `a`, row 3: ". The server gives the row only in the text of its
/// context, as in `COPY t, line 3, column a: "value"`.
fn copy_location(error: &DbError, columns: &[TargetColumn]) -> Option<String> {
    let context = error.where_()?.lines().find(|line| line.starts_with("COPY "))?;
    let (_, from_row) = context.split_once(", line ")?;
    let digits = from_row.find(|c: char| !c.is_ascii_digit()).unwrap_or(from_row.len());
    let (row, rest) = from_row.split_at(digits);
    // The name is not quoted and a value may follow it, so it is recognised among the known names.
    let from_column = rest.strip_prefix(", column ").unwrap_or("");
    let is_named = |name: &str| {
        from_column.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
    };
    let column = columns.iter().find(|column| is_named(&column.name));
    Some(match column.map(TargetColumn::shown_name).or(error.column()) {
        Some(column) => format!("column `{column}`, row {row}: "),
        None => format!("row {row}: "),
    })
}

/// Converts an error from a COMMIT. Only an ordinary ERROR from the server proves that the commit did not happen.
/// After anything else, such as a FATAL or a broken link, the outcome is unknown.
pub(crate) fn committing(error: Error) -> Fault {
    let is_rolled_back =
        error.as_db_error().is_some_and(|server| server.parsed_severity() == Some(Severity::Error));
    let fault = failed(error);
    if is_rolled_back {
        fault
    } else if fault.class() == Class::Transient {
        fault!(CommitUnknown, "lost the connection to PostgreSQL during the commit")
    } else {
        fault.with_code(Code::CommitUnknown)
    }
}

/// Converts an error that the server has sent. `location` is as for [`classified`].
fn from_server(error: &DbError, location: &str) -> Fault {
    classified(error.code().code(), error.message(), location)
}

/// Builds the fault for a SQLSTATE and the server's message. `location` names the row to blame, or is empty.
///
/// The comments give the names from PostgreSQL's appendix of error codes. Where one SQLSTATE has several causes, only
/// the server's text tells them apart.
pub(crate) fn classified(state: &str, message: &str, location: &str) -> Fault {
    let class = state.get(..2).unwrap_or("");
    match (class, state) {
        // invalid_authorization_specification
        ("28", _) => {
            fault!(AuthFailed, "{message}").with_hint("check the user and password in the connection's URL")
        }
        // invalid_catalog_name
        (_, "3D000") => fault!(NotFound, "{message}").with_hint("create it, or correct the connection's URL"),
        // undefined_table, invalid_schema_name
        (_, "42P01" | "3F000") => fault!(NotFound, "{message}").with_hint("check the name and its case"),
        // insufficient_privilege
        (_, "42501") => fault!(Denied, "{message}").with_hint("grant it to the connection's user"),
        // read_only_sql_transaction
        (_, "25006") => {
            fault!(Denied, "{message}").with_hint("a query may only read, and a target must not be a standby")
        }
        // feature_not_supported
        (_, "0A000") if message.contains("row-level security") => fault!(
            Refused,
            "a row-level security policy applies to the target, and PostgreSQL copies no rows into \
             such a table"
        )
        .with_hint("give the connection's user BYPASSRLS"),
        // syntax_error_or_access_rule_violation, feature_not_supported, invalid_schema_name, program_limit_exceeded
        ("42" | "0A" | "3F" | "54", _) => {
            fault!(BadSql, "PostgreSQL says: {message}").with_hint("correct the step")
        }
        // unique_violation
        (_, "23505") => fault!(BadValue, "{location}{message}")
            .with_hint(CORRECT_THE_DATA)
            .violating(Violation::UniqueKey),
        // integrity_constraint_violation
        ("23", _) => fault!(BadValue, "{location}{message}").with_hint(CORRECT_THE_DATA),
        // data_exception
        ("22", _) => fault!(BadValue, "{location}{}", hide_values(message))
            .with_hint("correct the value, or the column's type"),
        // connection_exception, admin_shutdown, crash_shutdown, cannot_connect_now, too_many_connections,
        // idle_in_transaction_session_timeout
        ("08", _) | (_, "57P01" | "57P02" | "57P03" | "53300" | "25P03") => {
            fault!(Unreachable, "PostgreSQL says: {message}").with_hint("check the server")
        }
        // transaction_rollback, lock_not_available, object_in_use
        ("40", _) | (_, "55P03" | "55006") => {
            fault!(Conflict, "{message}").with_hint("try again when the other session is done")
        }
        // out_of_memory
        (_, "53200") if message.contains("shared memory") => {
            fault!(LimitExceeded, "the step needs more locks than PostgreSQL has")
                .with_hint("raise `max_locks_per_transaction`, or split its tables")
        }
        // configuration_limit_exceeded
        (_, "53400") if message.contains("slots") => fault!(LimitExceeded, "{message}")
            .with_hint("drop one, or raise `max_replication_slots` and restart the server"),
        // query_canceled
        (_, "57014") => {
            fault!(Timeout, "{message}").with_hint("raise `statement_timeout` for the connection's user")
        }
        // plpgsql_error. What a function raises is free text, and often quotes the row.
        ("P0", _) => fault!(BadValue, "{location}a trigger or function raised error {state}")
            .with_hint("the server's log has its text"),
        _ => fault!(Storage, "PostgreSQL says: {} ({state})", hide_values(message))
            .with_hint("check the server's log"),
    }
}

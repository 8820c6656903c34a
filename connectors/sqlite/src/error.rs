//! Turns SQLite's errors into faults.

use rowferry_core::terms::CORRECT_THE_DATA;
use rowferry_core::{Fault, Violation, fault};
use rusqlite::ErrorCode;

/// This advice names the folder too, because SQLite keeps its journal there. In WAL mode even a reader writes to it.
const PERMIT_WRITING: &str = "let the user that runs rowferry write to the file and its folder, \
                              and under systemd add the folder to ReadWritePaths=";

/// Converts an error from any statement. SQLite's message is passed on, since it names tables and constraints, but
/// never values.
pub fn failed(error: rusqlite::Error) -> Fault {
    let message = match &error {
        // The whole text of this error would also quote the statement.
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    };
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            fault!(Conflict, "another program kept the SQLite file locked for a minute")
                .with_hint("try again when it is done")
        }
        Some(ErrorCode::CannotOpen) => fault!(NotFound, "{message}")
            .with_hint("check the path in the connection's URL")
            .with_other_fix(PERMIT_WRITING),
        Some(ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => {
            fault!(Denied, "{message}").with_hint(PERMIT_WRITING)
        }
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            fault!(BadFile, "{message}").with_hint("check the path in the connection's URL")
        }
        Some(ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch | ErrorCode::TooBig) => {
            let fault = fault!(BadValue, "{message}").with_hint(CORRECT_THE_DATA);
            if breaks_unique_key(&error) { fault.violating(Violation::UniqueKey) } else { fault }
        }
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            fault!(Storage, "{message}").with_hint("check the disk")
        }
        // SQLite has no code of its own for a missing table, so only its text shows that.
        _ if message.starts_with("no such table") => {
            fault!(NotFound, "{message}").with_hint("check the name")
        }
        _ => fault!(BadSql, "SQLite says: {message}").with_hint("correct the step"),
    }
}

fn breaks_unique_key(error: &rusqlite::Error) -> bool {
    use rusqlite::ffi::{SQLITE_CONSTRAINT_PRIMARYKEY, SQLITE_CONSTRAINT_ROWID, SQLITE_CONSTRAINT_UNIQUE};
    let codes = [SQLITE_CONSTRAINT_UNIQUE, SQLITE_CONSTRAINT_PRIMARYKEY, SQLITE_CONSTRAINT_ROWID];
    error.sqlite_error().is_some_and(|error| codes.contains(&error.extended_code.get()))
}

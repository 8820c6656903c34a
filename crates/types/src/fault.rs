//! The one error type: a stable code, a class that decides what happens next, and a message.

use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// Builds a [`Fault`] from a [`Code`] variant and a format string.
#[macro_export]
macro_rules! fault {
    ($code:ident, $($message:tt)+) => {
        $crate::Fault::new($crate::Code::$code, format!($($message)+))
    };
}

/// What a fault means for the step that met it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Trying again may work.
    Transient,
    /// A commit may or may not have happened; only the ledger knows.
    CommitUnknown,
    /// Someone has to change something first.
    Permanent,
}

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $class:ident;)+) => {
        /// The cause of a fault. Its name is public: receipts and gRPC statuses carry it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)+
        }

        impl Code {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// A name from a newer peer reads as [`Code::Internal`], which is never retried.
            pub fn from_name(name: &str) -> Self {
                match name { $($name => Self::$variant,)+ _ => Self::Internal }
            }

            pub fn class(self) -> Class {
                match self { $(Self::$variant => Class::$class,)+ }
            }
        }
    };
}

codes! {
    /// A command line or request makes no sense.
    BadUsage = "bad_usage", Permanent;
    /// A job file is wrong.
    BadJob = "bad_job", Permanent;
    /// A connection, profile or settings file is wrong.
    BadConfig = "bad_config", Permanent;
    /// A query or expression is wrong.
    BadSql = "bad_sql", Permanent;
    /// A value cannot arrive unchanged, or breaks a constraint.
    BadValue = "bad_value", Permanent;
    /// A data file breaks its format's rules.
    BadFile = "bad_file", Permanent;
    /// The input's columns do not fit the target's.
    SchemaMismatch = "schema_mismatch", Permanent;
    NotFound = "not_found", Permanent;
    /// A password, certificate or invite was not accepted.
    AuthFailed = "auth_failed", Permanent;
    /// A permission forbids it.
    Denied = "denied", Permanent;
    /// It would lose data, or the present state forbids it.
    Refused = "refused", Permanent;
    Unsupported = "unsupported", Permanent;
    LimitExceeded = "limit_exceeded", Permanent;
    /// The target's ledger is not where the coordinator expects it.
    LedgerMismatch = "ledger_mismatch", Permanent;
    /// Stored or received data fails its hash or its count.
    Corrupt = "corrupt", Permanent;
    /// A disk or database could not store or fetch something.
    Storage = "storage", Permanent;
    AgentOffline = "agent_offline", Permanent;
    Timeout = "timeout", Permanent;
    Cancelled = "cancelled", Permanent;
    Internal = "internal", Permanent;
    /// A server did not answer, or a link broke.
    Unreachable = "unreachable", Transient;
    /// Another writer was in the way.
    Conflict = "conflict", Transient;
    /// The agent restarted while it ran the step.
    Interrupted = "interrupted", Transient;
    CommitUnknown = "commit_unknown", CommitUnknown;
}

impl Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Messages are lower case, name the thing, and say what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: Code,
    pub message: String,
    /// Set if one row is to blame.
    #[serde(skip)]
    pub(crate) spot: Option<Box<Spot>>,
    /// Set if a reset is the way out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset: Option<Box<ResetAdvice>>,
}

/// What a fault knows about the reset that would mend it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResetAdvice {
    /// The source table, as a position names it, if resetting that one is enough.
    pub table: Option<String>,
    /// Why the source's history no longer leads on from the position. The coordinator stores it there.
    pub lost_history: Option<String>,
    /// The command for a shell. The coordinator adds it, since only it knows the whole job.
    pub command: Option<String>,
}

/// The parts of a message that a rejected row keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub column: Option<String>,
    pub cause: String,
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), spot: None, reset: None }
    }

    /// The source is not the one that the position was taken on: it was restored or replaced, or its log has a
    /// gap. The step then stays stopped until a reset. `table` is the only table concerned, if there is one.
    pub fn history_lost(cause: impl Display, table: Option<&str>) -> Self {
        let advice = ResetAdvice {
            table: table.map(Into::into),
            lost_history: Some(cause.to_string()),
            command: None,
        };
        let fault =
            fault!(Refused, "{cause}, so changes may be missing; the step stays stopped until it is reset");
        Self { reset: Some(Box::new(advice)), ..fault }
    }

    pub fn is_history_lost(&self) -> bool {
        self.reset.as_ref().is_some_and(|advice| advice.lost_history.is_some())
    }

    /// Marks a fault whose message advises a reset, so that the user is given the narrowest command for it.
    /// `table` is the source table that needs it, or `None` for the whole step.
    #[must_use]
    pub fn needing_reset(mut self, table: Option<&str>) -> Self {
        self.reset.get_or_insert_default().table = table.map(Into::into);
        self
    }

    /// Marks the fault as one row's own, so that `on_error` can keep that row aside.
    #[must_use]
    pub fn of_row(self, column: Option<&str>, cause: impl Into<String>) -> Self {
        Self { spot: Some(Box::new(Spot { column: column.map(Into::into), cause: cause.into() })), ..self }
    }

    pub fn is_of_row(&self) -> bool {
        self.spot.is_some()
    }

    /// For a fault of one value, its column and its cause.
    pub fn bad_value(&self) -> Option<(&str, &str)> {
        let spot = self.spot.as_ref()?;
        Some((spot.column.as_deref()?, &spot.cause))
    }

    pub fn class(&self) -> Class {
        self.code.class()
    }

    /// The message without its last part, which says what to do.
    pub fn without_fix(&self) -> &str {
        self.message.rsplit_once("; ").map_or(self.message.as_str(), |(cause, _)| cause)
    }

    /// Says where the fault happened.
    #[must_use]
    pub fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Classifies a failed file operation; `doing` reads like "read /srv/a.csv".
    pub fn io(doing: impl Display, error: &std::io::Error) -> Self {
        use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem, StorageFull};
        match error.kind() {
            NotFound => fault!(NotFound, "cannot {doing}: it does not exist; check the path"),
            ReadOnlyFilesystem => fault!(
                Denied,
                "cannot {doing}: the file system is read-only; under systemd, add the folder to ReadWritePaths="
            ),
            PermissionDenied if names_a_home(&doing.to_string()) => fault!(
                Denied,
                "cannot {doing}: {error}; give the user that runs rowferry access to it, or under systemd, \
                 where ProtectHome= hides home folders, move it to a place like /srv"
            ),
            PermissionDenied => {
                fault!(Denied, "cannot {doing}: {error}; give the user that runs rowferry access to it")
            }
            StorageFull => fault!(Storage, "cannot {doing}: the disk is full; free some space"),
            _ => fault!(Storage, "cannot {doing}: {error}"),
        }
    }
}

/// Whether the text has a path that systemd's `ProtectHome=` covers.
fn names_a_home(text: &str) -> bool {
    let is_in_home =
        |word: &str| ["/home", "/root", "/run/user"].iter().any(|home| Path::new(word).starts_with(home));
    text.split([' ', '`']).any(is_in_home)
}

/// Turns a library's error into a fault.
pub trait OrFault<T> {
    /// `doing` completes "cannot ...".
    fn or_fault(self, code: Code, doing: &str) -> Result<T>;
}

impl<T, E: Display> OrFault<T> for Result<T, E> {
    fn or_fault(self, code: Code, doing: &str) -> Result<T> {
        self.map_err(|error| Fault::new(code, format!("cannot {doing}: {error}")))
    }
}

/// The innermost message. Those around it only say that a request failed.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Blanks everything from the first quote mark to the last: engines quote offending values, and
/// do not escape the quotes inside them.
pub fn hide_values(message: &str) -> String {
    const MARKS: [char; 2] = ['\'', '"'];
    match (message.find(MARKS), message.rfind(MARKS)) {
        (Some(first), Some(last)) if first < last => {
            format!("{}(value){}", &message[..first], &message[last + 1..])
        }
        _ => message.to_owned(),
    }
}

/// Blanks the passwords of any URLs in text that echoes what a user typed.
pub fn hide_passwords(text: &str) -> String {
    text.split_inclusive('\n').map(hide_in_line).collect()
}

fn hide_in_line(line: &str) -> String {
    let mut line = line.to_owned();
    // A password may hold any character, so it reaches from the user name to the line's last `@`.
    if let Some(user) = line.find("://").map(|scheme| scheme + 3)
        && let Some(colon) = line[user..].find(':').map(|at| user + at)
        && let Some(host) = line.rfind('@').filter(|host| *host > colon)
    {
        line.replace_range(colon + 1..host, "***");
    }
    for key in ["password=", "secret=", "key=", "token=", "base64=", "sig="] {
        let starts: Vec<usize> = line.rmatch_indices(key).map(|(at, _)| at + key.len()).collect();
        for start in starts {
            if key == "password=" || line[..start].contains('?') {
                let end = line[start..].find(['&', '\n']).map_or(line.len(), |at| start + at);
                line.replace_range(start..end, "***");
            }
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_whatever_they_hold() {
        assert_eq!(hide_passwords("bad 'postgres://a:p@ss w/d@h/db'"), "bad 'postgres://a:***@h/db'");
        assert_eq!(hide_passwords("postgres://h/db?password=x&a=b"), "postgres://h/db?password=***&a=b");
        assert_eq!(hide_passwords("https://h:7420\nme@example.com"), "https://h:7420\nme@example.com");
    }

    #[test]
    fn only_a_refusal_in_a_home_folder_names_protect_home() {
        let names_it = |path: &str| {
            let refusal = std::io::Error::from(std::io::ErrorKind::PermissionDenied);
            Fault::io(format_args!("open the folder {path}"), &refusal).message.contains("ProtectHome=")
        };
        assert_eq!(["/home/ann", "/root", "/srv/home", "/homes"].map(names_it), [true, true, false, false]);
    }

    #[test]
    fn quoted_values_are_hidden_with_their_inner_quotes() {
        assert_eq!(hide_values("cannot cast 'o'brien' to int"), "cannot cast (value) to int");
    }
}

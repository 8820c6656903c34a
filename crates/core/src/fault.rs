//! The one error type. It has a stable code, whose class decides what happens next, and the parts of a message.
//!
//! A position is the checkpoint of an incremental step. A reset discards it, so that the source is read again. The
//! ledger is a target's own record of the batches that it has committed.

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

/// Defines [`Code`] from a table that has each variant with its public name and its [`Class`].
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

/// An error, which is shown as "CONTEXT: CAUSE; HINT", with each detail on a line below.
///
/// All parts are in lower case. Code that needs to know more than the [`Code`] reads a field, and never the text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub code: Code,
    /// Where it happened, from the outside in, such as the connection and then the table.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub context: Box<[String]>,
    /// What went wrong. In a fault from a release without these fields, this is the whole message.
    #[serde(rename = "message")]
    pub cause: String,
    /// What the user can do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// Further advice, such as a command to run.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub details: Box<[String]>,
    /// This is set if one row is to blame.
    #[serde(skip)]
    pub bad_row: Option<Box<BadRow>>,
    /// This is set if a rule of the target is broken for which a load has advice of its own.
    #[serde(skip)]
    pub violation: Option<Violation>,
    /// This is set if a reset fixes the fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset: Option<Box<ResetAdvice>>,
    /// This is set if a step that reads the rows of many agents knows which of them the fault concerns.
    #[serde(skip)]
    pub sites: Option<Box<SiteBlame>>,
    /// A load had locked its target's ledger and not found its batch there, so no earlier attempt has committed it.
    #[serde(skip)]
    pub is_batch_absent: bool,
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem())?;
        if let Some(hint) = &self.hint {
            write!(f, "; {hint}")?;
        }
        for detail in &self.details {
            write!(f, "\n{detail}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Fault {}

/// What a fault knows about the reset that would mend it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResetAdvice {
    /// The source table, as a position names it, if resetting that one is enough.
    pub table: Option<String>,
    /// Why the source's changes no longer continue from the position. The coordinator stores this text in the position.
    pub lost_history: Option<String>,
    /// The command for a shell. The coordinator adds it, since only it knows the whole job.
    pub command: Option<String>,
}

/// What a fault knows about the agents whose rows the step was reading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SiteBlame {
    /// The rows of these agents cannot be taken. Those of the others may be fine.
    Agents(Vec<String>),
    /// The load cannot check the rows of some agents without those of the others, so it must get them all at once.
    NeedsAll,
    /// The target would refuse the rows of any agent, so leaving some out does not help.
    Target,
}

/// What a fault knows about the one row that is to blame. It is stored with the row if that is rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadRow {
    /// The column with the bad value, if one value is to blame.
    pub column: Option<String>,
    /// What is wrong with the row, without its number or any advice.
    pub cause: String,
}

/// A rule of a target table that a load has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// Another row has the same values in a unique key or the primary key.
    UniqueKey,
    /// A value is NULL in a column that cannot hold that.
    NotNull,
    /// No input column feeds some column of the primary key.
    UnfedPrimaryKey,
}

impl Fault {
    pub fn new(code: Code, cause: impl Into<String>) -> Self {
        Self {
            code,
            context: Box::default(),
            cause: cause.into(),
            hint: None,
            details: Box::default(),
            bad_row: None,
            violation: None,
            reset: None,
            sites: None,
            is_batch_absent: false,
        }
    }

    /// Says what the user can do, in place of any earlier advice.
    #[must_use]
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), details: Box::default(), ..self }
    }

    /// Offers one more fix, after those that the hint has.
    #[must_use]
    pub fn with_other_fix(self, fix: impl Display) -> Self {
        let hint = match &self.hint {
            Some(hint) => format!("{hint}, or {fix}"),
            None => fix.to_string(),
        };
        Self { hint: Some(hint), ..self }
    }

    /// Adds a line below the message.
    #[must_use]
    pub fn with_detail(self, line: impl Display) -> Self {
        let details = self.details.into_iter().chain([line.to_string()]).collect();
        Self { details, ..self }
    }

    /// Gives the same message another code, for a caller that knows better what it means.
    #[must_use]
    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Makes the fault for a source that is not the one that the position was taken on: it was restored or replaced, or
    /// its log has a gap. The step then stays stopped until a reset. `table` is the only table concerned, if any.
    pub fn history_lost(cause: impl Display, table: Option<&str>) -> Self {
        let advice = ResetAdvice {
            table: table.map(Into::into),
            lost_history: Some(cause.to_string()),
            command: None,
        };
        let fault = fault!(Refused, "{cause}, so changes may be missing")
            .with_hint("the step stays stopped until it is reset");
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

    /// Says which agents' rows the fault concerns, so that a load with `missing: skip` can go on with the others.
    #[must_use]
    pub fn blaming_sites(self, blame: SiteBlame) -> Self {
        Self { sites: Some(Box::new(blame)), ..self }
    }

    /// Says that the fault is the target's own, whichever agents the rows come from.
    #[must_use]
    pub fn blaming_target(self) -> Self {
        self.blaming_sites(SiteBlame::Target)
    }

    /// Marks the fault as one row's own, so that `on_error` can keep that row aside.
    #[must_use]
    pub fn blaming_row(self, column: Option<&str>, cause: impl Into<String>) -> Self {
        Self {
            bad_row: Some(Box::new(BadRow { column: column.map(Into::into), cause: cause.into() })),
            ..self
        }
    }

    /// Whether one row is to blame, and not the whole step.
    pub fn blames_a_row(&self) -> bool {
        self.bad_row.is_some()
    }

    /// Returns the column and the cause, if one value is to blame.
    pub fn bad_value(&self) -> Option<(&str, &str)> {
        let row = self.bad_row.as_ref()?;
        Some((row.column.as_deref()?, &row.cause))
    }

    /// Says which of the target's rules is broken.
    #[must_use]
    pub fn violating(self, violation: Violation) -> Self {
        Self { violation: Some(violation), ..self }
    }

    pub fn class(&self) -> Class {
        self.code.class()
    }

    /// Returns the context and the cause, without any advice.
    pub fn problem(&self) -> String {
        let mut parts = self.context.to_vec();
        parts.push(self.cause.clone());
        parts.join(": ")
    }

    /// Says where the fault happened, outside any context that it has already.
    #[must_use]
    pub fn within(self, location: impl Display) -> Self {
        let context = [location.to_string()].into_iter().chain(self.context).collect();
        Self { context, ..self }
    }

    /// Classifies a failed file operation; `doing` reads like "read /srv/a.csv".
    pub fn io(doing: impl Display, error: &std::io::Error) -> Self {
        use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem, StorageFull};
        match error.kind() {
            NotFound => fault!(NotFound, "cannot {doing}: it does not exist").with_hint("check the path"),
            ReadOnlyFilesystem => fault!(Denied, "cannot {doing}: the file system is read-only")
                .with_hint("under systemd, add the folder to ReadWritePaths="),
            PermissionDenied if names_a_home(&doing.to_string()) => fault!(Denied, "cannot {doing}: {error}")
                .with_hint(
                    "give the user that runs rowferry access to it, or under systemd, \
                     where ProtectHome= hides home folders, move it to a place like /srv",
                ),
            PermissionDenied => fault!(Denied, "cannot {doing}: {error}")
                .with_hint("give the user that runs rowferry access to it"),
            StorageFull => fault!(Storage, "cannot {doing}: the disk is full").with_hint("free some space"),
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
    /// Makes a fault that reads "cannot DOING: ERROR".
    fn or_fault(self, code: Code, doing: &str) -> Result<T>;
}

impl<T, E: Display> OrFault<T> for Result<T, E> {
    /// Makes a fault that reads "cannot DOING: ERROR".
    fn or_fault(self, code: Code, doing: &str) -> Result<T> {
        self.map_err(|error| Fault::new(code, format!("cannot {doing}: {error}")))
    }
}

/// Returns the innermost message in a chain of errors. Those around it only say that a request failed.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    match error.source() {
        Some(source) => root_cause(source),
        None => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_in_a_home_folder_names_protect_home() {
        let names_it = |path: &str| {
            let refusal = std::io::Error::from(std::io::ErrorKind::PermissionDenied);
            Fault::io(format_args!("open the folder {path}"), &refusal).to_string().contains("ProtectHome=")
        };
        assert_eq!(["/home/ann", "/root", "/srv/home", "/homes"].map(names_it), [true, true, false, false]);
    }

    #[test]
    fn the_message_is_made_from_the_fields() {
        let fault = fault!(Refused, "it has rows")
            .with_hint("empty it")
            .with_other_fix("use `replace`")
            .with_detail("run `rowferry reset`")
            .within("table `a`")
            .within("in `shop`");
        assert_eq!(fault.problem(), "in `shop`: table `a`: it has rows");
        assert_eq!(
            fault.to_string(),
            "in `shop`: table `a`: it has rows; empty it, or use `replace`\nrun `rowferry reset`"
        );
        assert_eq!(serde_json::from_str::<Fault>(&serde_json::to_string(&fault).unwrap()).unwrap(), fault);
    }

    #[test]
    fn a_fault_that_was_stored_as_one_message_reads_whole() {
        let fault: Fault = serde_json::from_str(r#"{"code":"denied","message":"a: no; ask"}"#).unwrap();
        assert_eq!((fault.code, fault.to_string()), (Code::Denied, "a: no; ask".into()));
    }
}

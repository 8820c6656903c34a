//! How advice names a setting: as a key of a job file, or as the flag that `rowferry copy` has for it.
//!
//! A copy runs its whole job in one process and does nothing else, so the choice is made once for the process.

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicBool, Ordering};

/// Whether this process names flags, and not keys.
static NAMES_FLAGS: AtomicBool = AtomicBool::new(false);

/// From now on, each [`Term`] is shown as the user of `rowferry copy` knows it.
pub fn name_flags() {
    NAMES_FLAGS.store(true, Ordering::Relaxed);
}

/// Chooses between two versions of some advice. The second must work with the flags of `rowferry copy`, or else say
/// that it takes a job.
pub fn in_job_or_copy<T>(in_job: T, in_copy: T) -> T {
    if NAMES_FLAGS.load(Ordering::Relaxed) { in_copy } else { in_job }
}

/// Advises to set an option of the source file, without a value.
pub fn set_option(name: &str) -> String {
    in_job_or_copy(format!("set the option `{name}`"), format!("set --option {name}=VALUE"))
}

/// Advises to give an option of the source file this value, which the caller quotes if a shell needs that.
pub fn set_option_to(name: &str, value: impl Display) -> String {
    in_job_or_copy(format!("set the option `{name}` to {value}"), format!("set --option {name}={value}"))
}

/// Words for a message, in two versions. Use it in a format string, as in "make the column text with {TYPES}".
#[derive(Clone, Copy)]
pub struct Term {
    pub in_job: &'static str,
    pub in_copy: &'static str,
}

impl Term {
    /// Returns the version that this process shows.
    pub fn text(self) -> &'static str {
        in_job_or_copy(self.in_job, self.in_copy)
    }
}

impl Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// The setting that gives columns their types.
pub const TYPES: Term = Term { in_job: "`types`", in_copy: "--types COLUMN=TYPE" };
/// The setting that names a file's format, as in "set {FORMAT}".
pub const FORMAT: Term =
    Term { in_job: "`format`", in_copy: "--option format=FORMAT (--to-option for the target)" };
/// The option that skips a file's first rows, as in "pass over a title with {SKIP_ROWS}".
pub const SKIP_ROWS: Term = Term { in_job: "`skip_rows`", in_copy: "--option skip_rows=N" };
/// The option that skips a file's last rows.
pub const SKIP_LAST_ROWS: Term = Term { in_job: "`skip_last_rows`", in_copy: "--option skip_last_rows=N" };
/// The setting that names the columns by which a load matches rows.
pub const KEY: Term = Term { in_job: "`key`", in_copy: "--key" };
/// The type of load that erases the target's rows, as in "use {REPLACE}".
pub const REPLACE: Term = Term { in_job: "`replace`", in_copy: "--type replace" };
/// The setting that chooses a transfer's columns or links a load's. A copy has no flag for it.
pub const COLUMNS: Term = Term { in_job: "`columns`", in_copy: "`columns` in a job file" };
/// Where columns can be renamed or computed, as in "rename it {IN_A_MAP}".
pub const IN_A_MAP: Term = Term { in_job: "in a map", in_copy: "with --query or in a job file's map" };
/// The advice for a row that a target's constraint refuses.
pub const CORRECT_THE_DATA: Term =
    Term { in_job: "correct the data in a map or at the source", in_copy: "correct the data at the source" };
/// The advice for a value that a target's column cannot hold.
pub const CORRECT_THE_VALUE: Term = Term {
    in_job: "correct the value in a map or at the source, or change the target's column",
    in_copy: "correct the value at the source, or change the target's column",
};

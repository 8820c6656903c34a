//! What the check of a job needs besides its parsed keys.

use std::collections::BTreeMap;

use serde_saphyr::Location;

use crate::program::ScriptCheck;

pub(crate) struct CheckContext<'a> {
    /// The job file as it is written.
    pub text: &'a str,
    /// The text of each file and stored schema that the job names, by that name.
    pub attachments: &'a BTreeMap<String, String>,
    pub check_script: ScriptCheck,
}

impl CheckContext<'_> {
    /// Returns a value as the job file spells it.
    pub(crate) fn text_at(&self, location: Location) -> &str {
        self.text.get(crate::yaml::byte_range(location)).unwrap_or_default()
    }
}

//! How far a transfer with a cursor has read. It is stored as JSON in the coordinator's state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Lease;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The greatest value of the cursor so far, as text. Absent until a row has been read.
    pub value: Option<String>,
    /// The attempt that stored the hashes of what has been read at `value`. Without one, everything has.
    pub marks: Option<Lease>,
    /// The columns that those hashes cover.
    pub columns: Vec<String>,
    /// For `tables`, the position of each by its name. Their hashes are all with `marks`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, Position>,
}

/// The mark of a row or a file, from its parts. Stored marks depend on it.
pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let (mut hasher, mut mark) = (blake3::Hasher::new(), [0; 16]);
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize_xof().fill(&mut mark);
    u128::from_le_bytes(mark)
}

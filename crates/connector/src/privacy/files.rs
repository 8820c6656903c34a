//! What `deny_columns` and `mask` must also see to in a connection that holds files.
//!
//! Rules know a column by its name, and a file has names only once it is parsed. With another delimiter, or without its
//! header, the same values would arrive under other names. So only the host may say how its files are parsed.

use rowferry_core::terms::FORMAT;
use rowferry_core::{Result, fault};
use rowferry_job::{Cursor, Format, Transfer};

use super::guard::Guard;
use super::key::MaskKey;
use crate::source::file_history::{EncryptedHistory, FileHistory, undecryptable};

/// Refuses a transfer that would parse the files named by `pattern` in its own way.
pub(super) fn check_transfer(guard: &Guard, transfer: &Transfer, pattern: &str) -> Result<()> {
    let connection = &guard.rules.connection;
    if transfer.format.is_some() && transfer.format != Format::from_file_name(pattern) {
        return Err(fault!(
            Denied,
            "connection `{connection}` denies or masks columns, so only a file's ending may say its format"
        )
        .with_hint(format!("remove {FORMAT}, and give the files an ending such as .csv")));
    }
    for (option, value) in &transfer.options.0 {
        let is_permitted = match guard.settings.options.text(option) {
            Some(of_connection) => of_connection == value,
            // These choose or label what is read, and do not change how it is parsed.
            None => matches!(option.as_str(), "sheet" | "file_column" | "reused_names"),
        };
        if !is_permitted {
            return Err(fault!(
                Denied,
                "connection `{connection}` denies or masks columns, so a job cannot set the option `{option}`"
            )
            .with_hint("set it in the connection's `options`"));
        }
    }
    if transfer.cursor == Some(Cursor::Files) && guard.rules.key.is_none() {
        return Err(fault!(
            Denied,
            "`cursor: files` stores hashes of whole rows, from which a protected value could be guessed"
        )
        .with_hint(format!("give connection `{connection}` a `mask_key`, with which they are encrypted")));
    }
    Ok(())
}

/// Encrypts what `cursor: files` remembers. That has hashes of real values, and is stored on the central host.
pub(super) fn encrypt(history: &FileHistory, key: &MaskKey) -> Result<FileHistory> {
    let encrypted = EncryptedHistory { count: history.count(), digits: key.encrypt(history.encode()?)? };
    Ok(FileHistory { encrypted: Some(encrypted), ..FileHistory::default() })
}

/// Undoes [`encrypt`]. A history from before the connection had rules is returned as it is.
pub(super) fn decrypt(history: &FileHistory, key: &MaskKey) -> Result<FileHistory> {
    match &history.encrypted {
        Some(encrypted) => FileHistory::decode(&key.decrypt(&encrypted.digits).ok_or_else(undecryptable)?),
        None => Ok(history.clone()),
    }
}

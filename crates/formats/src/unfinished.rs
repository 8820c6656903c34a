//! The signs that a file's writer may not be done, and the wait for it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rowferry_core::{Result, fault};
use rowferry_job::{Format, Transfer, split_compression};

use crate::CheckCancelled;
use crate::errors::unreadable;
use crate::selection::Selection;
use crate::storage::{FileStore, StoredFile};

/// A file that has not changed for this long is not growing. A run waits this long to be sure.
pub(crate) const QUIET_TIME: Duration = Duration::from_secs(2);
/// A file that looks cut short counts as finished when it has not changed for this long. Many whole files lack their
/// last line break, so the wait must end.
pub(crate) const CUT_SHORT_WAIT: Duration = Duration::from_secs(30);

/// Whether a writer could still be adding to the file. Objects in a bucket, and the files that rowferry writes into a
/// folder, appear whole. With `min_age`, the user has said when a file is finished.
pub(crate) fn may_grow(file: &StoredFile, selection: &Selection, transfer: &Transfer) -> bool {
    !file.is_object() && selection.manifest_columns.is_none() && transfer.min_age.is_zero()
}

/// The clock of a network share may be ahead, and a file must not wait for that.
pub(crate) fn time_from_change(file: &StoredFile) -> Duration {
    file.modified.elapsed().unwrap_or_else(|ahead| ahead.duration())
}

/// Plain delimited text is valid wherever it is cut, so only a missing line break gives it away.
pub(crate) fn is_plain_delimited(file: &StoredFile, format: Format) -> bool {
    matches!(format, Format::Csv | Format::Tsv) && split_compression(file.name()).1.is_none()
}

/// Whether a file of this `size` ends in a line break. In little-endian UTF-16, a zero byte follows the break's own.
pub(crate) fn ends_in_line_break(file: &File, size: u64) -> Result<bool> {
    let mut end = [0; 2];
    let length = file.read_at(&mut end, size.saturating_sub(2)).map_err(unreadable)?;
    Ok(matches!(end[..length], [.., b'\n' | b'\r'] | [b'\n' | b'\r', 0]))
}

pub(crate) fn sleep(time: Duration, check_cancelled: CheckCancelled<'_>) -> Result<()> {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        check_cancelled()?;
        std::thread::sleep(left.min(Duration::from_millis(50)));
    }
    Ok(())
}

/// Waits until all selected files have been unchanged for long enough to count as finished. It fails, in a way that is
/// tried again, if one of them changes meanwhile.
pub(crate) fn await_writers(
    storage: &dyn FileStore,
    selection: &Selection,
    transfer: &Transfer,
    check_cancelled: CheckCancelled<'_>,
) -> Result<()> {
    let is_recent =
        |file: &&StoredFile| may_grow(file, selection, transfer) && time_from_change(file) < CUT_SHORT_WAIT;
    let recent = Vec::from_iter(selection.files.iter().filter(is_recent));
    let mut wait = Duration::ZERO;
    for file in &recent {
        let looks_cut_short = file.size == 0
            || (is_plain_delimited(file, selection.format)
                && !ends_in_line_break(&storage.open(file, check_cancelled)?, file.size)?);
        let needed = if looks_cut_short { CUT_SHORT_WAIT } else { QUIET_TIME };
        wait = wait.max(needed.saturating_sub(file.age()));
    }
    let end = Instant::now() + wait;
    loop {
        for file in &recent {
            if storage.has_changed(file)? {
                return Err(fault!(Conflict, "file `{}` is still being written", file.name())
                    .with_hint("run the job again when it is finished, or set `min_age`"));
            }
        }
        let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(()) };
        sleep(left.min(QUIET_TIME), check_cancelled)?;
    }
}

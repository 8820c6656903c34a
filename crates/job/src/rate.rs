//! Reads a limit on the bytes a second, as a step's `rate` and an agent's `--rate` are written.

use bytesize::ByteSize;

/// Returns the bytes a second of a text such as `20kB/s`, unless it has another form or is below 1kB/s.
pub fn parse_rate(text: &str) -> Option<u64> {
    let size: ByteSize = format!("{}B", text.strip_suffix("B/s")?).parse().ok()?;
    Some(size.as_u64()).filter(|bytes| *bytes >= 1000)
}

//! The fuzz targets for the binary log.

use arrow::datatypes::{DataType, Field};
use mysql_async::binlog::BinlogVersion;
use mysql_async::binlog::events::{Event, FormatDescriptionEvent};
use rowferry_types::{Engine, Tags};

use super::statement::meaning;
use super::values::{IMAGES, Layout};
use crate::fuzz::pieces;
use crate::journal::Stamp;
use crate::journal::fuzz::{delivers, following};
use crate::mysql::types::Declared;

/// The event that describes a table. Its frame is always sound, because the library reads that.
fn table_map(kinds: &[u8], metadata: &[u8]) -> Option<Event> {
    const MEMBERS: &[u8] = b"\x03\x01x\x01y\x02\xc3\xa9";
    let counted = |bytes: &[u8]| Some([&[u8::try_from(bytes.len()).ok()?], bytes].concat());
    let names: Vec<u8> = (b'a'..).take(kinds.len()).flat_map(|name| [1, name]).collect();
    let members = counted(&MEMBERS.repeat(kinds.len()))?;
    let body = [
        &b"\x01\0\0\0\0\0\0\0\x04shop\0\x06orders\0"[..],
        &counted(kinds)?,
        &counted(metadata)?,
        &vec![0xff; kinds.len().div_ceil(8)],
        &[4],
        &counted(&names)?,
        &[5],
        &members,
        &[6],
        &members,
    ]
    .concat();
    let size = u32::try_from(19 + body.len()).ok()?.to_le_bytes();
    let event = [&[0, 0, 0, 0, 19, 0, 0, 0, 0][..], &size, &[0; 6], &body].concat();
    Event::read(&FormatDescriptionEvent::new(BinlogVersion::Version4), &event[..]).ok()
}

/// The first piece is the kind of a rows event, and its data. Each other piece is a column: its type in the log, the
/// length of its metadata, that, and its declared type. An event that lacks its last byte must lack a row or be refused.
pub fn binlog(input: &[u8]) -> bool {
    let read = |cut: usize| {
        let pieces = pieces(input);
        let (mut kinds, mut metadata, mut fields) = (Vec::new(), Vec::new(), Vec::new());
        for (name, piece) in ('a'..='p').zip(&pieces[1..]) {
            let [kind, length, rest @ ..] = piece else { return None };
            let (own, declared) = rest.split_at_checked(usize::from(length % 3))?;
            let declared = str::from_utf8(declared).ok()?;
            let data_type = match Declared::parse(declared)?.slot().0 {
                DataType::UInt64 => DataType::Decimal128(20, 0),
                other => other,
            };
            kinds.push(*kind);
            metadata.extend_from_slice(own);
            fields.push(Field::new(name, data_type, true).with_declared(Engine::Mysql, declared));
        }
        let (kind, event) = pieces[0].split_first()?;
        let ops = IMAGES[usize::from(kind / 2 % 3)];
        let (map, mut changes) = (table_map(&kinds, &metadata)?, following(fields, true));
        let mut layout = Layout::new(&map.read_event().ok()?, 0, &changes).ok()?;
        let event = &event[..event.len().checked_sub(cut)?];
        layout.rows(event, kind & 1 == 1, ops, &Stamp::default(), &mut changes).ok()?;
        Some(changes)
    };
    let Some(whole) = read(0) else { return false };
    assert!(read(1).is_none_or(|cut| cut.count < whole.count), "a byte was not read");
    delivers(&whole)
}

/// A value in MySQL's binary JSON, which must give JSON of a size in proportion.
pub fn jsonb(input: &[u8]) -> bool {
    let mut text = Vec::new();
    let is_taken = super::jsonb::write(input, &mut text).is_some();
    assert!(text.len() <= 32 * input.len() + 1024, "{} bytes of text", text.len());
    assert!(!is_taken || serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok(), "not JSON");
    is_taken
}

/// A byte that says whether the server ignores the case of names, and a statement, whose meaning no comment before it
/// may change. It is refused if it stops the stream.
pub fn statement(input: &[u8]) -> bool {
    let Some((ignores_case, sql)) = input.split_first() else { return false };
    let changes = following(vec![Field::new("id", DataType::Int32, true)], true);
    let [plain, commented] = ["", "/* why */ "].map(|comment| {
        meaning(
            &format!("{comment}{}", String::from_utf8_lossy(sql)),
            "shop",
            ignores_case & 1 == 1,
            &changes,
        )
    });
    assert_eq!(plain, commented);
    !matches!(plain, super::statement::Meaning::Unfollowable(..))
}

//! Rows of the binary log as the text that a SELECT gives. The library's own reading gets zero years, negative times
//! and JSON's decimals wrong.

use std::io::Write;
use std::ops::Range;

use encoding_rs::Encoding;
use mysql_async::binlog::events::{OptionalMetadataField, TableMapEvent};
use mysql_async::consts::ColumnType::{self, *};
use rowferry_types::{Engine, Fault, Result, Tags, changes, fault, rare, uuid_text};

use super::jsonb;
use crate::journal::{Cell, Collected, Stamp, lost};
use crate::mysql::types::Declared;

/// For an insert, an update and a delete: the operation of each image of a row.
pub(super) const IMAGES: [&[&str]; 3] =
    [&[changes::PUT], &[changes::BEFORE, changes::AFTER], &[changes::DELETE]];

pub(super) struct Layout {
    table: usize,
    columns: Vec<Column>,
    /// For each followed column, its place among those.
    places: Vec<Option<usize>>,
    /// One row's values, and where each lies in them.
    text: Vec<u8>,
    spans: Vec<Option<Range<usize>>>,
}

struct Column {
    kind: ColumnType,
    sizes: [usize; 2],
    /// `None` if it is not followed.
    declared: Option<Declared>,
    /// `None` for UTF-8, and for what is no text.
    encoding: Option<&'static Encoding>,
    members: Vec<Vec<u8>>,
}

fn damaged() -> Fault {
    fault!(Corrupt, "a row in the binary log cannot be read; check the server's disk, and the job's position")
}

pub(super) fn charset(declared: &Declared) -> &str {
    declared.collation.as_deref().and_then(|name| name.split('_').next()).unwrap_or_default()
}

fn encoding(declared: &Declared) -> Option<Option<&'static Encoding>> {
    Some(Some(match charset(declared) {
        "" | "binary" | "ascii" | "utf8" | "utf8mb3" | "utf8mb4" => return Some(None),
        "latin1" => encoding_rs::WINDOWS_1252,
        "latin2" => encoding_rs::ISO_8859_2,
        "cp1250" => encoding_rs::WINDOWS_1250,
        "cp1251" => encoding_rs::WINDOWS_1251,
        "ucs2" | "utf16" => encoding_rs::UTF_16BE,
        "utf16le" => encoding_rs::UTF_16LE,
        _ => return None,
    }))
}

fn big(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

pub(super) fn little(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

impl Layout {
    pub(super) fn new(map: &TableMapEvent<'_>, table: usize, changes: &Collected) -> Result<Self> {
        let (mut names, mut enums, mut sets) = (Vec::new(), Vec::new(), Vec::new());
        for field in map.iter_optional_meta() {
            match field.map_err(|_| damaged())? {
                OptionalMetadataField::ColumnName(all) => {
                    names.extend(all.iter_names().flatten().map(|name| name.name().into_owned()))
                }
                OptionalMetadataField::EnumStrValue(all) => {
                    enums.extend(
                        all.iter_values().flatten().map(|one| {
                            one.values().iter().map(|member| member.value_raw().to_vec()).collect()
                        }),
                    );
                }
                OptionalMetadataField::SetStrValue(all) => {
                    sets.extend(
                        all.iter_values().flatten().map(|one| {
                            one.values().iter().map(|member| member.value_raw().to_vec()).collect()
                        }),
                    );
                }
                _ => {}
            }
        }
        // Rows without columns would take no bytes, and so never end.
        if map.columns_count() == 0 {
            return Err(damaged());
        }
        if names.len() as u64 != map.columns_count() {
            return Err(lost(
                "the log has rows without their columns' names (set `binlog_row_metadata` to FULL)",
            ));
        }
        let (schema, mut enums, mut sets) =
            (&changes.table(table).schema, enums.into_iter(), sets.into_iter());
        let column = |(place, name): (usize, &String)| {
            let unsupported = || {
                fault!(
                    Unsupported,
                    "rowferry cannot read the type or character set of column `{name}` from the log; change it, or leave it out"
                )
            };
            let kind = map.get_column_type(place).ok().flatten().ok_or_else(unsupported)?;
            let declared = schema
                .field_with_name(name)
                .ok()
                .map(|field| field.declared(Engine::Mysql).and_then(Declared::parse).ok_or_else(unsupported))
                .transpose()?;
            let metadata = map.get_column_metadata(place).unwrap_or_default();
            let members = if kind == MYSQL_TYPE_ENUM {
                enums.next()
            } else if kind == MYSQL_TYPE_SET {
                sets.next()
            } else {
                None
            };
            Ok(Column {
                kind,
                sizes: [0, 1].map(|place| metadata.get(place).copied().unwrap_or(0).into()),
                encoding: declared.as_ref().map_or(Some(None), encoding).ok_or_else(unsupported)?,
                declared,
                members: members.unwrap_or_default(),
            })
        };
        let places = changes.places(table, &names.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(Self {
            table,
            columns: names.iter().enumerate().map(column).collect::<Result<_>>()?,
            places,
            text: Vec::new(),
            spans: Vec::new(),
        })
    }

    /// `ops` has one for each image of a row in this kind of event.
    pub(super) fn rows(
        &mut self,
        mut event: &[u8],
        has_extras: bool,
        ops: &[&str],
        stamp: &Stamp,
        changes: &mut Collected,
    ) -> Result<()> {
        let (width, bitmap) = (self.columns.len(), self.columns.len().div_ceil(8));
        let is_set = |bits: &[u8], place: usize| bits[place / 8] >> (place % 8) & 1 == 1;
        let extras = if has_extras { event.get(8..10).map(little).ok_or_else(damaged)? } else { 0 };
        event
            .split_off(..8 + usize::try_from(extras).unwrap_or(0) + if width < 251 { 1 } else { 3 })
            .ok_or_else(damaged)?;
        for _ in ops {
            let present = event.split_off(..bitmap).ok_or_else(damaged)?;
            if !(0..width).all(|place| is_set(present, place)) {
                return Err(lost(
                    "a writer had only parts of its rows logged (set its `binlog_row_image` to FULL)",
                ));
            }
        }
        for (image, op) in ops.iter().enumerate().cycle() {
            if image == 0 && event.is_empty() {
                break;
            }
            let nulls = event.split_off(..bitmap).ok_or_else(damaged)?;
            self.text.clear();
            self.spans.clear();
            for (place, column) in self.columns.iter().enumerate() {
                let start = self.text.len();
                if !is_set(nulls, place) {
                    let stored = column.take(&mut event)?;
                    column
                        .declared
                        .as_ref()
                        .map_or(Some(()), |declared| column.spell(stored, declared, &mut self.text))
                        .ok_or_else(damaged)?;
                }
                self.spans.push((!is_set(nulls, place)).then_some(start..self.text.len()));
            }
            let cell = |place: &Option<usize>| {
                place
                    .and_then(|place| self.spans[place].clone())
                    .map_or(Cell::Null, |span| Cell::Value(&self.text[span]))
            };
            changes.push(self.table, op, stamp, self.places.iter().map(cell))?;
        }
        Ok(())
    }
}

/// The bytes of so many decimal digits, of which nine take four.
fn decimal_size(digits: usize) -> usize {
    digits / 9 * 4 + [0, 1, 1, 2, 2, 3, 3, 4, 4][digits % 9]
}

pub(super) fn decimal(stored: &[u8], precision: usize, scale: usize, out: &mut Vec<u8>) -> Option<()> {
    let is_negative = stored.first()? & 0x80 == 0;
    let mut bytes: Vec<u8> = stored.iter().map(|byte| if is_negative { !byte } else { *byte }).collect();
    bytes[0] ^= 0x80;
    let (whole, mut rest) = (precision.checked_sub(scale)?, &bytes[..]);
    let mut digits = |groups: &mut dyn Iterator<Item = usize>| {
        groups
            .filter(|width| *width > 0)
            .map(|width| {
                Some(format!("{:0width$}", big(rest.split_off(..decimal_size(width))?)))
                    .filter(|group| group.len() == width)
            })
            .collect::<Option<String>>()
    };
    let before = digits(&mut [whole % 9].into_iter().chain(std::iter::repeat_n(9, whole / 9)))?;
    let after = digits(&mut std::iter::repeat_n(9, scale / 9).chain([scale % 9]))?;
    write!(
        out,
        "{}{:0>1}{}{after}",
        if is_negative { "-" } else { "" },
        before.trim_start_matches('0'),
        if scale > 0 { "." } else { "" }
    )
    .ok()
}

/// From the bits of year and month, day, hour, minute and second.
pub(super) fn date_and_time(packed: u64, micros: u64) -> String {
    let (months, day) = (packed >> 22, packed >> 17 & 31);
    format!(
        "{:04}-{:02}-{day:02} {:02}:{:02}:{:02}.{micros:06}",
        months / 13,
        months % 13,
        packed >> 12 & 31,
        packed >> 6 & 63,
        packed & 63
    )
}

pub(super) fn time(is_negative: bool, packed: u64, micros: u64) -> String {
    format!(
        "{}{:02}:{:02}:{:02}.{micros:06}",
        if is_negative { "-" } else { "" },
        packed >> 12 & 1023,
        packed >> 6 & 63,
        packed & 63
    )
}

impl Column {
    /// Takes the bytes of one value off the front of `rest`.
    fn take<'a>(&self, rest: &mut &'a [u8]) -> Result<&'a [u8]> {
        let [first, second] = self.sizes;
        let mut prefixed =
            |width: usize| rest.split_off(..width).and_then(|length| usize::try_from(little(length)).ok());
        let size = match self.kind {
            MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => Some(1),
            MYSQL_TYPE_SHORT => Some(2),
            MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE => Some(3),
            MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT => Some(4),
            MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE => Some(8),
            MYSQL_TYPE_NEWDECIMAL => {
                first.checked_sub(second).map(|whole| decimal_size(whole) + decimal_size(second))
            }
            MYSQL_TYPE_TIME2 => Some(3 + first.div_ceil(2)),
            MYSQL_TYPE_TIMESTAMP2 => Some(4 + first.div_ceil(2)),
            MYSQL_TYPE_DATETIME2 => Some(5 + first.div_ceil(2)),
            MYSQL_TYPE_BIT => Some(second + first.div_ceil(8)),
            MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => Some(second),
            MYSQL_TYPE_VARCHAR => prefixed(if second == 0 { 1 } else { 2 }),
            // The high bits of its length are kept, inverted, in the type.
            MYSQL_TYPE_STRING => prefixed(if first & 0x30 == 0x30 { 1 } else { 2 }),
            MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_JSON | MYSQL_TYPE_VECTOR => prefixed(first),
            _ => {
                return Err(fault!(
                    Unsupported,
                    "the table has a column in a format from before MySQL 5.6; run ALTER TABLE ... FORCE, and `rowferry reset`"
                ));
            }
        };
        size.and_then(|size| rest.split_off(..size)).ok_or_else(damaged)
    }

    fn spell(&self, stored: &[u8], declared: &Declared, out: &mut Vec<u8>) -> Option<()> {
        let fraction = |bytes: &[u8], value: u64| Some(value * [0, 10_000, 100, 1].get(bytes.len())?);
        let mut put = |text: &dyn std::fmt::Display| write!(out, "{text}").ok();
        match self.kind {
            MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG => {
                let spare = 64 - 8 * stored.len();
                if declared.unsigned {
                    put(&little(stored))
                } else {
                    put(&((little(stored) << spare).cast_signed() >> spare))
                }
            }
            MYSQL_TYPE_YEAR => {
                put(&Some(little(stored)).filter(|year| *year > 0).map_or(0, |year| 1900 + year))
            }
            MYSQL_TYPE_FLOAT => put(&format_args!("{:e}", f32::from_le_bytes(stored.try_into().ok()?))),
            MYSQL_TYPE_DOUBLE => put(&format_args!("{:e}", f64::from_le_bytes(stored.try_into().ok()?))),
            MYSQL_TYPE_NEWDECIMAL => decimal(stored, self.sizes[0], self.sizes[1], out),
            MYSQL_TYPE_BIT => put(&big(stored)),
            MYSQL_TYPE_NEWDATE => put(&format_args!(
                "{}-{}-{}",
                little(stored) >> 9,
                little(stored) >> 5 & 15,
                little(stored) & 31
            )),
            MYSQL_TYPE_DATETIME2 => {
                put(&date_and_time(big(&stored[..5]) ^ 1 << 39, fraction(&stored[5..], big(&stored[5..]))?))
            }
            MYSQL_TYPE_TIMESTAMP2 => {
                match (big(&stored[..4]).cast_signed(), fraction(&stored[4..], big(&stored[4..]))?) {
                    (0, 0) => put(&"0-0-0 0:0:0"),
                    (seconds, micros) => {
                        let day = chrono::DateTime::from_timestamp(seconds, 0)?.date_naive();
                        put(&format_args!(
                            "{day} {}",
                            rare::clock(seconds % 86_400 * 1_000_000 + micros.cast_signed())
                        ))
                    }
                }
            }
            MYSQL_TYPE_TIME2 => {
                // One number with a bias, whose last bytes are the fraction.
                let bits = 8 * stored.get(3..).filter(|bytes| bytes.len() < 4)?.len();
                let signed = big(stored).cast_signed() - (1 << (23 + bits));
                let size = signed.unsigned_abs();
                put(&time(signed < 0, size >> bits, fraction(&stored[3..], size & ((1 << bits) - 1))?))
            }
            MYSQL_TYPE_JSON => jsonb::write(stored, out),
            MYSQL_TYPE_ENUM => match usize::try_from(little(stored)).ok()?.checked_sub(1) {
                Some(place) => self.text(self.members.get(place)?, out),
                None => Some(()),
            },
            // A bit without a member.
            MYSQL_TYPE_SET if self.members.len() < 64 && little(stored) >> self.members.len() != 0 => None,
            MYSQL_TYPE_SET => {
                let mut chosen = self
                    .members
                    .iter()
                    .take(64)
                    .enumerate()
                    .filter(|(place, _)| little(stored) >> place & 1 == 1)
                    .enumerate();
                chosen.try_for_each(|(number, (_, member))| {
                    out.write_all(&b","[..number.min(1)]).ok().and_then(|()| self.text(member, out))
                })
            }
            // The log drops the zeros at the end of a value of fixed length.
            MYSQL_TYPE_STRING if !declared.is_text() => {
                let mut whole = stored.to_vec();
                whole.resize(self.sizes[1].max(stored.len()), 0);
                match declared.base {
                    "uuid" => put(&uuid_text(&whole.try_into().ok()?)),
                    "inet4" => put(&std::net::Ipv4Addr::from(<[u8; 4]>::try_from(whole).ok()?)),
                    "inet6" => put(&std::net::Ipv6Addr::from(<[u8; 16]>::try_from(whole).ok()?)),
                    _ => out.write_all(&whole).ok(),
                }
            }
            _ => self.text(stored, out),
        }
    }

    fn text(&self, stored: &[u8], out: &mut Vec<u8>) -> Option<()> {
        match self.encoding {
            Some(encoding) => out
                .write_all(encoding.decode_without_bom_handling_and_without_replacement(stored)?.as_bytes())
                .ok(),
            None => out.write_all(stored).ok(),
        }
    }
}

//! Integers and short texts cross between the host and Lua a column at a time, as `string.pack` spells them.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::Int64Type;
use mlua::{Function, Lua, Table, Value};

use crate::column::Cell;

/// More would cost too much of a script's memory.
const MOST_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Packing {
    Integers,
    Texts,
}

impl Packing {
    pub(crate) fn format(self, rows: usize) -> String {
        match self {
            Self::Integers => "j",
            Self::Texts => "s",
        }
        .repeat(rows)
    }

    pub(crate) fn cells(self, mut bytes: &[u8]) -> Vec<Cell<'_>> {
        let next = || match self {
            Self::Integers => Some(Cell::Whole(i64::from_ne_bytes(bytes.split_off(..8)?.try_into().ok()?))),
            Self::Texts => {
                let length = usize::from_ne_bytes(bytes.split_off(..size_of::<usize>())?.try_into().ok()?);
                Some(Cell::Bytes(Cow::Borrowed(bytes.split_off(..length)?)))
            }
        };
        std::iter::from_fn(next).collect()
    }
}

/// The function that [`list`] needs.
pub(crate) fn unpacker(lua: &Lua) -> mlua::Result<Function> {
    lua.load("return { string.unpack(...) }").into_function()
}

/// The values of 64-bit integers or texts. What follows the last row is no value of theirs.
pub(crate) fn list(lua: &Lua, unpacker: &Function, values: &ArrayRef) -> mlua::Result<Table> {
    let size = |texts: &StringArray| texts.offsets().lengths().sum::<usize>();
    let (packing, bytes) = match values.as_string_opt::<i32>() {
        Some(texts) if size(texts) > MOST_BYTES => return lua.create_sequence_from(texts),
        Some(texts) => {
            let mut bytes = Vec::with_capacity(size(texts) + 8 * texts.len());
            for text in texts.iter().map(Option::unwrap_or_default) {
                bytes.extend_from_slice(&text.len().to_ne_bytes());
                bytes.extend_from_slice(text.as_bytes());
            }
            (Packing::Texts, lua.create_string(bytes)?)
        }
        None => (
            Packing::Integers,
            lua.create_string(values.as_primitive::<Int64Type>().values().inner().as_slice())?,
        ),
    };
    let list: Table = unpacker.call((packing.format(values.len()), bytes))?;
    for (row, _) in values.nulls().into_iter().flatten().enumerate().filter(|(_, is_valid)| !is_valid) {
        list.raw_seti(row + 1, Value::Nil)?;
    }
    Ok(list)
}

//! The integers and short texts that a script writes. They leave Lua at once, and need no other check.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::column::Cell;

/// Longer texts stay in Lua, where they count against the script's memory.
const SHORT: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Whole(i64),
    Text(&'a [u8]),
}

/// The plain values of one of O's columns, each after its row.
pub(crate) enum Column {
    Wholes(RangeInclusive<i64>, Vec<(usize, i64)>),
    Texts(Vec<u8>, Vec<(usize, Range<usize>)>),
    /// It has none.
    Other,
}

/// By the places of O's columns.
pub(crate) struct Plain(Mutex<Vec<Column>>);

impl Plain {
    pub(crate) fn new(columns: Vec<Column>) -> Self {
        Self(Mutex::new(columns))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Vec<Column>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if the value is not plain for that column. A row gets at most one.
    pub(crate) fn keep(&self, place: usize, row: usize, value: Value<'_>) -> bool {
        match (self.lock().get_mut(place), value) {
            (Some(Column::Wholes(range, wholes)), Value::Whole(whole)) if range.contains(&whole) => {
                wholes.push((row, whole));
            }
            (Some(Column::Texts(bytes, spans)), Value::Text(text))
                if text.len() <= SHORT && (text.is_ascii() || str::from_utf8(text).is_ok()) =>
            {
                spans.push((row, bytes.len()..bytes.len() + text.len()));
                bytes.extend_from_slice(text);
            }
            _ => return false,
        }
        true
    }
}

impl Column {
    pub(crate) fn clear(&mut self) {
        match self {
            Self::Wholes(_, wholes) => wholes.clear(),
            Self::Texts(bytes, spans) => {
                bytes.clear();
                spans.clear();
            }
            Self::Other => {}
        }
    }

    pub(crate) fn for_each<'a>(&'a self, mut take: impl FnMut(usize, Cell<'a>)) {
        match self {
            Self::Wholes(_, wholes) => wholes.iter().for_each(|(row, whole)| take(*row, Cell::Whole(*whole))),
            Self::Texts(bytes, spans) => {
                spans
                    .iter()
                    .for_each(|(row, span)| take(*row, Cell::Bytes(Cow::Borrowed(&bytes[span.clone()]))));
            }
            Self::Other => {}
        }
    }
}

//! Other spellings of numbers and dates, such as `1.234,5` and `31/01/2024`. A column keeps its text and
//! is tagged with its notation, so that a text target gets the one and every other target the value.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Field};
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime};

use crate::{Misfit, Number, Tags, convert};

const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notation {
    /// `.` or `,`. The other one, a space or an apostrophe may stand between thousands.
    pub decimal: Option<char>,
    /// As for `strftime`. A time of day may follow it.
    pub date: Option<String>,
}

impl Notation {
    /// Reads `%d.%m.%Y` or `DD.MM.YYYY`. `None` unless it gives a whole date.
    pub fn date_format(text: &str) -> Option<String> {
        const WORDS: [(&str, &str); 6] =
            [("YYYY", "%Y"), ("YY", "%y"), ("MMM", "%b"), ("MON", "%b"), ("MM", "%m"), ("DD", "%d")];
        let format = match text.contains('%') {
            true => text.to_owned(),
            false => WORDS.iter().fold(text.to_uppercase(), |text, (word, code)| text.replace(word, code)),
        };
        let (moment, mut written) =
            (NaiveDate::from_ymd_opt(2025, 3, 31)?.and_hms_opt(14, 30, 0)?, String::new());
        write!(written, "{}", moment.and_utc().format(&format)).ok()?;
        read_date(&written, &format)?.starts_with("2025-03-31").then_some(format)
    }

    /// The value in rowferry's spelling, if it is a number or a date in this notation.
    pub fn read(&self, text: &str) -> Option<String> {
        let date = self.date.as_ref().and_then(|format| read_date(text.trim(), format));
        date.or_else(|| read_number(text.trim(), self.decimal?))
    }

    /// A date or timestamp of rowferry's in this notation, if that loses nothing.
    pub fn write_date(&self, text: &str) -> Option<String> {
        let format = self.date.as_ref()?;
        let (day, time) = text.split_once([' ', 'T']).unwrap_or((text, ""));
        let (day, local) = (day.parse::<NaiveDate>().ok()?, time.trim_end_matches("+00:00"));
        let moment = day.and_time(if time.is_empty() { NaiveTime::MIN } else { local.parse().ok()? });
        let mut written = String::new();
        write!(written, "{}", moment.and_utc().format(format)).ok()?;
        let is_same = |written: &String| {
            self.read(written)
                .is_some_and(|read| read == text || time.is_empty() && read == format!("{text} 00:00:00"))
        };
        [written.clone(), format!("{written} {time}")].into_iter().find(is_same)
    }
}

fn read_number(text: &str, mark: char) -> Option<String> {
    let unsigned = text.strip_prefix(['-', '\u{2212}']).unwrap_or(text);
    let (whole, fraction) =
        unsigned.split_once(mark).map_or((unsigned, None), |(whole, rest)| (whole, Some(rest)));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let mut plain = String::from(if unsigned.len() < text.len() { "-" } else { "" });
    match whole.chars().find(|c| !c.is_ascii_digit()) {
        None => plain += Some(whole).filter(|whole| is_digits(whole))?,
        Some(between @ ('.' | ',' | ' ' | '\u{a0}' | '\u{202f}' | '\'' | '\u{2019}'))
            if !whole.starts_with('0') =>
        {
            for (index, group) in whole.split(between).enumerate() {
                plain += Some(group).filter(|group| {
                    is_digits(group) && (group.len() == 3 || index == 0 && group.len() < 3)
                })?;
            }
        }
        Some(_) => return None,
    }
    match fraction {
        Some(fraction) => is_digits(fraction).then(|| format!("{plain}.{fraction}")),
        None => Some(plain),
    }
}

fn read_date(text: &str, format: &str) -> Option<String> {
    let (day, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
    // `%Y` also takes `24`, as the year 24.
    if !(1000..=9999).contains(&day.year()) {
        return None;
    } else if let Ok(instant) = DateTime::parse_from_str(text, format) {
        return Some(format!("{}+00:00", instant.naive_utc()));
    } else if ["%H", "%I", "%k", "%l", "%T", "%R", "%r", "%X", "%c", "%s"]
        .iter()
        .any(|code| format.contains(code))
    {
        return Some(NaiveDateTime::parse_from_str(text, format).ok()?.to_string());
    } else if rest.is_empty() {
        return Some(day.to_string());
    }
    let time = rest.strip_prefix([' ', 'T', ','])?.trim_start();
    let (time, zone) = time.split_at(time.find(['+', '-', 'Z']).unwrap_or(time.len()));
    let time = CLOCKS.iter().find_map(|clock| NaiveTime::parse_from_str(time.trim_end(), clock).ok())?;
    Some(format!("{}{zone}", day.and_time(time)))
}

/// The values of `field` in rowferry's spelling. Text that is not in its notation stays as it is.
pub fn respelled(array: &ArrayRef, field: &Field) -> Result<ArrayRef, Misfit> {
    let (Some(notation), Some(texts)) = (field.notation(), array.as_string_opt::<i32>()) else {
        return Ok(Arc::clone(array));
    };
    let has_point = |text: &str| text.contains('.') && Number::parse(text.trim()).is_some();
    let respell = |(row, text): (usize, Option<_>)| match text.map(|text| (text, notation.read(text))) {
        Some((text, None)) if notation.decimal == Some(',') && has_point(text) => {
            Err(Misfit::new(row, "the number has a decimal point, and the option `decimal` says comma"))
        }
        read => Ok(read.map(|(text, value)| value.map_or(Cow::Borrowed(text), Cow::Owned))),
    };
    Ok(Arc::new(texts.iter().enumerate().map(respell).collect::<Result<StringArray, _>>()?))
}

/// [`convert`] for a column that may have a notation. Text stays as it is spelled.
pub fn convert_column(array: &ArrayRef, field: &Field, to: &DataType) -> Result<ArrayRef, Misfit> {
    if *to == DataType::Utf8 { convert(array, to) } else { convert(&respelled(array, field)?, to) }
}

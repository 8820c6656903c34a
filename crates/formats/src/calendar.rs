//! Corrects early dates in Parquet and Avro files from Spark and Hive.
//!
//! Both formats store a date as a number of days in the Gregorian calendar, however early it is. Old versions of Spark
//! and Hive counted in the Julian calendar up to 1582, so their number for `1500-01-01` means another date to every
//! other reader. A file's metadata says which calendar it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Date32Array, Int64Array};
use arrow::datatypes::{DataType, Date32Type, Field, Int64Type};
use chrono::NaiveDate;
use rowferry_core::terms::COLUMNS;
use rowferry_core::{Fault, fault};
use rowferry_data::ConversionError;

use crate::arrays::{cast, convert_each};
use crate::intervals::units_per_day;

/// A file's metadata, by key.
pub(super) type Notes = BTreeMap<String, String>;

/// The key under which Spark stores its own schema. Its oldest versions write this key, but not their version number.
pub(super) const SPARK_SCHEMA: &str = "org.apache.spark.sql.parquet.row.metadata";
const SPARK_VERSION: &str = "org.apache.spark.version";
const SPARK_ZONE: &str = "org.apache.spark.timeZone";
/// A newer Spark writes these keys when it was told to use the Julian calendar.
const SPARK_LEGACY: &str = "org.apache.spark.legacyDateTime";
const SPARK_LEGACY_INT96: &str = "org.apache.spark.legacyINT96";
/// Hive's keys in Parquet and in Avro. Their value is `false` for the Julian calendar.
const HIVE_IS_GREGORIAN: [&str; 2] = ["writer.date.proleptic", "writer.proleptic"];

/// The Julian day number of 1970-01-01.
pub(super) const EPOCH_DAY_NUMBER: i64 = 2_440_588;
/// From 1582-10-15 on, the two calendars agree. Like all days here, it is counted from 1970.
const FIRST_GREGORIAN_DAY: i64 = -141_427;
/// From 1900-01-01 on, Java's old and new rules for time zones agree too.
const FIRST_DAY_OF_1900: i64 = -25_567;

/// The calendar in which a file counts its early days.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Calendar {
    Gregorian,
    Julian,
    /// The file leaves it open, so early values cannot be read.
    Unknown,
}

/// One file's calendar for each kind of value.
pub(super) struct Calendars {
    dates: Calendar,
    /// The calendar of timestamps with a time zone.
    instants: Calendar,
    /// The calendar of Parquet's old INT96 timestamps, which Spark changed one version later.
    pub int96: Calendar,
}

pub(super) fn is_from_spark(metadata: &Notes) -> bool {
    metadata.keys().any(|key| key.starts_with("org.apache.spark."))
}

impl Calendars {
    /// Reads the calendars from a file's metadata.
    pub(super) fn of(metadata: &Notes) -> Self {
        let is_utc = metadata
            .get(SPARK_ZONE)
            .is_some_and(|zone| matches!(zone.trim_start_matches("Etc/"), "UTC" | "GMT" | "Z" | "+00:00"));
        // In any other zone, the offset of an early instant has changed along with the calendar.
        let for_instants = |calendar| match calendar {
            Calendar::Julian if !is_utc => Calendar::Unknown,
            other => other,
        };
        // Spark became Gregorian in version 3.0, and for INT96 timestamps in 3.1.
        let dates = Calendar::from_metadata(metadata, SPARK_LEGACY, (3, 0));
        let int96 = Calendar::from_metadata(metadata, SPARK_LEGACY_INT96, (3, 1));
        Self { dates, instants: for_instants(dates), int96: for_instants(int96) }
    }

    /// Turns stored dates and instants into the Gregorian values with the year, month and day that their writer meant.
    /// Values of other types stay as they are.
    pub(super) fn correct(&self, values: &ArrayRef) -> Result<ArrayRef, ConversionError> {
        match values.data_type() {
            DataType::Date32 => self.dates.correct(values),
            DataType::Timestamp(_, Some(_)) => self.instants.correct(values),
            _ => Ok(Arc::clone(values)),
        }
    }

    /// Refuses values that would read back differently if they were added to a file with these calendars.
    pub(super) fn check_unaffected(&self, values: &ArrayRef) -> Result<(), ConversionError> {
        // An unknown calendar refuses every value that the Julian one might change.
        let strict = |calendar| if calendar == Calendar::Julian { Calendar::Unknown } else { calendar };
        let calendars =
            Self { dates: strict(self.dates), instants: strict(self.instants), int96: self.int96 };
        match calendars.correct(values) {
            Ok(_) => Ok(()),
            Err(error) => Err(ConversionError::new(
                error.row,
                "the value is too early for the legacy calendar of the file",
            )),
        }
    }
}

impl Calendar {
    /// Reads one calendar from a file's metadata. Spark is Gregorian from the version `gregorian_since` on, unless the
    /// file has `legacy_key`.
    fn from_metadata(metadata: &Notes, legacy_key: &str, gregorian_since: (u32, u32)) -> Self {
        let is_old_hive =
            HIVE_IS_GREGORIAN.iter().any(|key| metadata.get(*key).is_some_and(|value| value == "false"));
        if is_old_hive || metadata.contains_key(legacy_key) {
            return Self::Julian;
        }
        match spark_version(metadata) {
            Some(version) if version < gregorian_since => Self::Julian,
            None if metadata.contains_key(SPARK_SCHEMA) => Self::Unknown,
            _ => Self::Gregorian,
        }
    }

    /// Turns dates or timestamps that were counted in this calendar into Gregorian ones.
    pub(super) fn correct(self, values: &ArrayRef) -> Result<ArrayRef, ConversionError> {
        if self == Self::Gregorian {
            return Ok(Arc::clone(values));
        }
        let DataType::Timestamp(unit, _) = values.data_type() else {
            let correct = |day: i32| self.correct_day(day.into(), FIRST_GREGORIAN_DAY)?.try_into().ok();
            let days: Vec<Option<i32>> = self.correct_each(values.as_primitive::<Date32Type>(), correct)?;
            return Ok(Arc::new(Date32Array::from(days)));
        };
        let a_day = units_per_day(*unit);
        let correct = |count: i64| {
            let day = count.div_euclid(a_day);
            count.checked_add((self.correct_day(day, FIRST_DAY_OF_1900)? - day) * a_day)
        };
        let counts = cast(values, &DataType::Int64)?;
        let counts = self.correct_each(counts.as_primitive::<Int64Type>(), correct)?;
        cast(&(Arc::new(Int64Array::from(counts)) as ArrayRef), values.data_type())
    }

    /// Corrects each value that is not NULL. If one has no Gregorian counterpart, the error says why.
    fn correct_each<T>(
        self,
        values: impl IntoIterator<Item = Option<T>>,
        correct: impl Fn(T) -> Option<T>,
    ) -> Result<Vec<Option<T>>, ConversionError> {
        if self == Self::Julian {
            return convert_each(values, "the value is a day that only the Julian calendar has", correct);
        }
        let cause =
            "the value is so early that it depends on a calendar or time zone which the file leaves open";
        let hint = Some("write the file again with Spark 3.1 or later, in the rebase mode CORRECTED");
        convert_each(values, cause, correct).map_err(|error| ConversionError { hint, ..error })
    }

    /// Returns the Gregorian number for a day, or `None` if there is no certain one. From `first_certain` on, a day
    /// is the same in every calendar.
    fn correct_day(self, day: i64, first_certain: i64) -> Option<i64> {
        match self {
            Self::Julian if day < FIRST_GREGORIAN_DAY => Some(julian_date(day)?.to_epoch_days().into()),
            Self::Unknown if day < first_certain => None,
            _ => Some(day),
        }
    }
}

/// Returns the major and the minor version of the Spark that wrote the file.
fn spark_version(metadata: &Notes) -> Option<(u32, u32)> {
    let mut numbers = metadata.get(SPARK_VERSION)?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Returns the Gregorian date with the year, month and day that `day` has in the Julian calendar. There is none for
/// a leap day such as 1500-02-29.
fn julian_date(day: i64) -> Option<NaiveDate> {
    // Years that start in March end with their leap day. Four have 1,461 days, and five of their months 153.
    const FIRST_OF_MARCH_IN_YEAR_0: i64 = 1_721_118 - EPOCH_DAY_NUMBER;
    let quarter_days = 4 * (day - FIRST_OF_MARCH_IN_YEAR_0) + 3;
    let day_of_year = quarter_days.rem_euclid(1461) / 4;
    let months_after_march = (5 * day_of_year + 2) / 153;
    let day_of_month = day_of_year - (153 * months_after_march + 2) / 5 + 1;
    let month = (months_after_march + 2) % 12 + 1;
    let year = quarter_days.div_euclid(1461) + i64::from(month < 3);
    NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day_of_month.try_into().ok()?)
}

/// Changes the metadata to say that the file is Gregorian. That is true once rowferry has written all its rows anew.
pub(super) fn declare_gregorian(metadata: &mut Notes) {
    metadata.remove(SPARK_LEGACY);
    metadata.remove(SPARK_LEGACY_INT96);
    for key in HIVE_IS_GREGORIAN {
        metadata.entry(key.into()).and_modify(|value| *value = "true".into());
    }
    // Spark has no key that says "Gregorian", and decides by the writer's version.
    if Calendars::of(metadata).dates != Calendar::Gregorian {
        metadata.insert(SPARK_VERSION.into(), "3.0.0".into());
    }
}

/// The fault for a stored value that cannot be read exactly. `rows_before` counts the rows before its batch.
pub(super) fn unreadable_value(error: &ConversionError, column: &Field, rows_before: u64) -> Fault {
    let row = rows_before + error.row as u64 + 1;
    fault!(Unsupported, "column `{}`, row {row}: {}", column.name(), error.cause)
        .with_hint(error.hint.unwrap_or("correct the value"))
        .with_other_fix(format!("leave the column out with {COLUMNS}"))
}

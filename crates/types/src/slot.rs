//! A target's column as a load sees it: the type to convert to, and the limits that the target
//! would otherwise enforce by quietly changing the value.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Time64MicrosecondType, TimestampMicrosecondType};

use crate::{Misfit, Number, Result, convert};

#[derive(Clone, Debug)]
pub struct Slot {
    pub name: String,
    /// The target's own name for the type, for messages.
    pub type_name: String,
    pub data_type: DataType,
    pub nullable: bool,
    pub limits: Vec<Limit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Text of at most this many characters.
    Chars(usize),
    /// Text of at most this many bytes.
    Bytes(usize),
    /// Text without the character NUL.
    NoNul,
    /// Text that, if it is a number, fits this precision and scale.
    Digits(i64, i64),
    /// Text that is a number which a 64-bit integer or float holds.
    MachineNumber,
    /// Text that is no number, or one that is spelled the same after it was stored as one.
    StaysText,
    NoNan,
    /// Microseconds with at most this many digits after the second.
    SecondDigits(u32),
}

impl Slot {
    fn fit(&self, array: &ArrayRef) -> Result<ArrayRef, Misfit> {
        if !self.nullable
            && let Some(row) = array.logical_nulls().and_then(|nulls| nulls.iter().position(|valid| !valid))
        {
            return Err(Misfit::new(row, "the value is NULL, which a key or a NOT NULL column cannot be"));
        }
        let array = convert(array, &self.data_type)?;
        self.limits.iter().try_for_each(|limit| limit.check(&array))?;
        Ok(array)
    }
}

/// Each column of `batch`, converted for the slot in the same position.
pub fn fit_batch(slots: &[Slot], batch: &RecordBatch, rows_before: u64) -> Result<Vec<ArrayRef>> {
    const FIX: &str = "correct the value in a map or at the source, or change the target's column";
    let fit = |(slot, column): (&Slot, _)| {
        slot.fit(column).map_err(|misfit| misfit.at(&slot.name, &slot.type_name, rows_before, FIX))
    };
    slots.iter().zip(batch.columns()).map(fit).collect()
}

impl Limit {
    fn check(self, array: &ArrayRef) -> Result<(), Misfit> {
        match self.first_breach(array) {
            Some(row) => Err(Misfit::new(row, self.cause())),
            None => Ok(()),
        }
    }

    fn first_breach(self, array: &ArrayRef) -> Option<usize> {
        match self {
            Self::Chars(most) => first_text(array, |text| text.len() > most && text.chars().count() > most),
            Self::Bytes(most) => first_text(array, |text| text.len() > most),
            Self::NoNul if !array.as_string_opt::<i32>()?.value_data().contains(&0) => None,
            Self::NoNul => first_text(array, |text| text.contains('\0')),
            Self::Digits(precision, scale) => first_text(array, |text| {
                Number::parse(text.trim_ascii()).is_some_and(|number| !number.fits(precision, scale))
            }),
            Self::MachineNumber => first_text(array, |text| !is_machine_number(text.trim_ascii())),
            Self::StaysText => first_text(array, |text| {
                Number::parse(text.trim_ascii()).is_some()
                    && !text.parse::<i64>().is_ok_and(|n| n.to_string() == text)
            }),
            Self::NoNan => {
                array.as_primitive_opt::<Float64Type>()?.iter().position(|v| v.is_some_and(f64::is_nan))
            }
            Self::SecondDigits(digits) => {
                let too_fine =
                    |micros: Option<i64>| micros.is_some_and(|m| m % 10i64.pow(6 - digits.min(6)) != 0);
                match array.as_primitive_opt::<TimestampMicrosecondType>() {
                    Some(moments) => moments.iter().position(too_fine),
                    None => array.as_primitive_opt::<Time64MicrosecondType>()?.iter().position(too_fine),
                }
            }
        }
    }

    fn cause(self) -> String {
        match self {
            Self::Chars(most) => format!("the text is longer than {most} characters"),
            Self::Bytes(most) => format!("the text is longer than {most} bytes"),
            Self::NoNul => "the text holds a NUL character".into(),
            Self::Digits(..) => "the number has more digits than the type keeps".into(),
            Self::MachineNumber => {
                "the value is not a number that a 64-bit integer or float holds exactly".into()
            }
            Self::StaysText => "the column would turn this text into a number".into(),
            Self::NoNan => "the value is NaN, which the target would store as NULL".into(),
            Self::SecondDigits(_) => "the value has more fractional digits than the type keeps".into(),
        }
    }
}

fn first_text(array: &ArrayRef, breaches: impl Fn(&str) -> bool) -> Option<usize> {
    array.as_string_opt::<i32>()?.iter().position(|text| text.is_some_and(&breaches))
}

fn is_machine_number(text: &str) -> bool {
    Number::parse(text).is_some_and(|number| {
        number.scaled(0).is_some_and(|whole| i64::try_from(whole).is_ok())
            || text.parse::<f64>().is_ok_and(|float| Number::parse(&format!("{float:e}")) == Some(number))
    })
}
